//! Runs the vramp allocator beside its peers on the same traces, and prints the tables.
//!
//! Every allocator is driven by the same loops, each in a process of its own.

mod allocator;
mod busy;
mod figures;
mod graphs;
mod ipc;
mod launches;
mod long_traces;
mod pairs;
mod pinned;
mod recording;
mod replay;
mod scale;
mod shims;
mod subjects;
mod tables;
mod targets;
mod threads;
mod worker;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use serde::de::DeserializeOwned;

use allocator::Allocator;
use figures::Run;

/// Run the vramp allocator beside its peers on the same traces
#[derive(Parser)]
struct Args {
    /// What to measure
    #[arg(long, value_enum, default_value_t)]
    suite: Suite,
    /// Traces of alloc and free rows [default: all in the folder `traces`]
    traces: Vec<PathBuf>,
    /// Run only these allocators
    #[arg(long, value_delimiter = ',')]
    only: Vec<Allocator>,
    /// Run vramp alone on the simulator, whose times say nothing about a GPU
    #[arg(long, conflicts_with = "only")]
    simulated: bool,
    /// Also write all figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Measure one allocator in this process, and write its figures to the --json file
    #[arg(long, hide = true, requires = "json")]
    worker: Option<Allocator>,
    /// As --worker, in the pinned suite
    #[arg(long, hide = true, requires = "json")]
    pinner: Option<pinned::Pinner>,
    /// Be the other process of the ipc suite
    #[arg(long, hide = true)]
    ipc_role: Option<ipc::Role>,
    /// The worker's compiled shim
    #[arg(long, hide = true)]
    shim: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Suite {
    /// The caching allocator, on traces and in loops
    #[default]
    Cache,
    /// Graph pools
    Graphs,
    /// Pinned host memory
    Pinned,
    /// Sharing between processes
    Ipc,
    /// What recording a trace costs
    Recording,
    /// `vramp replay` on a million rows and on ten million. It needs no GPU
    LongTraces,
}

fn main() -> Result<()> {
    let args = Args::parse();
    match args.suite {
        Suite::Cache => run_cache_suite(args),
        Suite::Graphs => graphs::run(&args),
        Suite::Pinned => pinned::run(&args),
        Suite::Ipc => ipc::run(&args),
        Suite::Recording => recording::run(args.simulated),
        Suite::LongTraces => long_traces::run(),
    }
}

fn run_cache_suite(mut args: Args) -> Result<()> {
    if args.traces.is_empty() {
        let folder =
            std::fs::read_dir("traces").context("no traces given, and no folder `traces`")?;
        args.traces = folder.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        args.traces.retain(|path| path.to_string_lossy().contains(".csv"));
        args.traces.sort();
    }
    let traces: Vec<_> =
        args.traces.iter().map(|path| replay::Trace::load(path)).collect::<Result<_>>()?;
    if let (Some(allocator), Some(json)) = (args.worker, &args.json) {
        let figures = worker::measure(allocator, args.shim.as_deref(), args.simulated, &traces)?;
        return Ok(std::fs::write(json, serde_json::to_vec(&figures)?)?);
    }

    let allocators = match &args.only[..] {
        _ if args.simulated => &[Allocator::Vramp],
        [] => Allocator::value_variants(),
        only => only,
    };
    if !args.simulated {
        gpu_sys::Driver::cuda().context("the benchmark needs a GPU; --simulated runs without")?;
    }
    let folder = tempfile::tempdir()?;
    let mut run = Run::default();
    for (&allocator, shim) in allocators.iter().zip(shims::build_all(allocators, folder.path())) {
        eprintln!("running {allocator}");
        match shim {
            Err(shims::Unbuilt::NotInstalled(what)) => run.skipped.push((allocator, what)),
            Err(shims::Unbuilt::Failed(error)) => {
                run.failed.push((allocator, format!("{error:#}")))
            }
            Ok(shim) => match run_worker(&args, allocator, shim.as_deref(), folder.path()) {
                Ok(figures) => run.measured.push((allocator, figures)),
                Err(error) => run.failed.push((allocator, format!("{error:#}"))),
            },
        }
    }
    tables::print(&run);
    if !args.simulated {
        targets::print(&run);
    }
    if let Some(json) = &args.json {
        std::fs::write(json, serde_json::to_vec_pretty(&run)?)?;
    }
    ensure!(run.failed.is_empty(), "an allocator failed");
    Ok(())
}

fn run_worker<T: DeserializeOwned>(
    args: &Args,
    allocator: Allocator,
    shim: Option<&Path>,
    folder: &Path,
) -> Result<T> {
    run_process(
        args,
        ["--worker", &allocator.to_string()],
        allocator.torch_settings(),
        shim,
        folder,
    )
}

/// Runs this program again with the arguments `role`, and reads the figures that it writes.
fn run_process<T: DeserializeOwned>(
    args: &Args,
    role: [&str; 2],
    torch_settings: &str,
    shim: Option<&Path>,
    folder: &Path,
) -> Result<T> {
    let json = folder.join("figures.json");
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--suite", args.suite.to_possible_value().context("no such suite")?.get_name()]);
    command.args(role).arg("--json").arg(&json);
    command.args(shim.iter().flat_map(|shim| ["--shim".as_ref(), shim.as_os_str()]));
    command.args(args.simulated.then_some("--simulated")).arg("--").args(&args.traces);
    command.env_remove("PYTORCH_CUDA_ALLOC_CONF").env("PYTORCH_ALLOC_CONF", torch_settings);
    // RMM logs every refusal, and sizing its pools provokes many.
    let output = command.stdout(Stdio::null()).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let last_words = log.lines().rev().take(5).collect::<Vec<_>>().join(" / ");
    ensure!(output.status.success(), "{}: {last_words}", output.status);
    Ok(serde_json::from_slice(&std::fs::read(json)?)?)
}
