// Layers, lowest first. A module imports only from the lines above its own.
// 1. alone, api, asan, chart, layers, programs, python, qemu
// 2. needs
// 3. environment, matrix, numa
// 4. ci, torch, wheel
// 5. pack

//! The workspace's chores, run as `cargo xtask`.

mod alone;
mod api;
mod asan;
mod chart;
mod ci;
mod environment;
mod layers;
mod matrix;
mod needs;
mod numa;
mod pack;
mod programs;
mod python;
mod qemu;
mod torch;
mod wheel;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

use crate::matrix::Cost;

const LIBRARIES: [&str; 6] =
    ["gpu-sys", "device-cache", "graph-pool", "numa-host", "ipc-memory", "gpu-sleep"];
/// Every feature but `hwloc`, which links a library that a machine may lack.
const PORTABLE_FEATURES: &str = "--features=cuda,sim,f16,serde,async";
/// The programs that are run alone and under `vramp run`.
const TEST_PROGRAMS: &str = "crates/vramp-stand-in/tests/programs";
/// For builds whose tests are over sooner than optimising them would be.
const UNOPTIMISED: [&str; 2] = ["--config", "profile.dev.opt-level=0"];

/// The arguments that make a test program leave out the tests with these names.
fn skipping<'a>(names: &[&'a str]) -> Vec<&'a str> {
    names.iter().flat_map(|name| ["--skip", name]).collect()
}

/// The workspace's chores
#[derive(Parser)]
enum Task {
    /// Run every check; those that need what this machine lacks are listed as skipped
    Ci {
        /// Fail without a GPU, PyTorch or CuPy, rather than skip their rows
        #[arg(long)]
        require_gpu: bool,
        /// Run only the linters, the Rust tests and a few short rows
        #[arg(long)]
        quick: bool,
        /// Skip only the slowest rows
        #[arg(long, conflicts_with = "quick")]
        usual: bool,
    },
    /// Boot machines with 2 and 8 NUMA nodes under qemu, and check where pages go
    Numa {
        /// Only unpack qemu, a kernel and busybox from Debian's archive into the target folder
        #[arg(long)]
        fetch: bool,
    },
    /// Use the crates from outside the checkout, as packages and through a git URL
    Alone,
    /// Compare the public API with its snapshot in the folder `api`
    Api {
        /// Write the snapshot instead
        #[arg(long)]
        bless: bool,
    },
    /// Check that each crate's imports follow the layers at the top of its lib.rs or main.rs
    Layers {
        /// The crates to check [default: all]
        crates: Vec<String>,
    },
    /// Draw the chart of docs/benchmarks.md from its tables
    Chart {
        /// Fail if it is stale, and write nothing
        #[arg(long)]
        check: bool,
    },
    /// Run random programs over all crates; `-- --help` lists the flags
    Soak {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Run the tests of the crates with unsafe code under AddressSanitizer
    Asan,
    /// Run the PyTorch tests on the simulator, once for each release
    Torch {
        /// The releases of PyTorch
        #[arg(value_parser = needs::RELEASES, default_values = needs::RELEASES)]
        releases: Vec<String>,
        /// Flags for pytest, after `--`
        #[arg(last = true)]
        pytest_flags: Vec<String>,
    },
    /// Build a manylinux wheel whose users need no compiler, and check it on each PyTorch
    Wheel {
        /// The versions of PyTorch that get a compiled shim
        #[arg(default_values = wheel::TORCH_VERSIONS)]
        versions: Vec<String>,
        /// Fail unless the wheel meets this tag, such as manylinux_2_28_x86_64
        #[arg(long, value_name = "TAG")]
        platform: Option<String>,
    },
    /// Pack the GPU tests, examples and benchmark for a host with no Rust and no network
    Pack {
        /// The folder to fill, relative to the workspace
        #[arg(default_value = "gpu-pack")]
        folder: PathBuf,
        /// Also pack the checks of the shim on the `c10` libraries of this Python's PyTorch
        #[arg(long, value_name = "PYTHON")]
        c10: Option<PathBuf>,
        /// Pack nothing else, which takes a few MiB
        #[arg(long, requires = "c10")]
        only_c10: bool,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no workspace")?);
    // The tasks look for what cargo has built in there.
    shell.set_var("CARGO_TARGET_DIR", shell.current_dir().join("target"));
    match task {
        Task::Ci { require_gpu, quick: true, .. } => ci::run(&shell, require_gpu, Cost::Quick),
        Task::Ci { require_gpu, usual: true, .. } => ci::run(&shell, require_gpu, Cost::Slow),
        Task::Ci { require_gpu, .. } => ci::run(&shell, require_gpu, Cost::Slowest),
        Task::Numa { fetch: true } => qemu::Tools::fetch(&shell),
        Task::Numa { fetch: false } => numa::run(&shell),
        Task::Soak { flags } => {
            Ok(cmd!(shell, "cargo run --release -p vramp-soak -- {flags...}").run()?)
        }
        Task::Alone => alone::run(&shell),
        Task::Api { bless } => api::run(&shell, bless),
        Task::Layers { crates } => layers::run(&shell, &crates),
        Task::Chart { check } => chart::run(&shell, check),
        Task::Asan => asan::run(&shell),
        Task::Torch { releases, pytest_flags } => torch::run(&shell, &releases, &pytest_flags),
        Task::Wheel { versions, platform } => wheel::run(&shell, &versions, platform.as_deref()),
        Task::Pack { folder, c10, only_c10 } => {
            pack::run(&shell, &folder, c10.as_deref(), only_c10)
        }
    }
}
