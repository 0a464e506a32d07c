//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use gpu_sys::Driver;
use gpu_sys::sim::Simulator;
use serde::Serialize;

use crate::allocator::Allocator;

/// Run the vramp allocator beside its peers. The exit status is 1 if a target is missed
#[derive(Parser)]
pub struct Args {
    /// What to measure
    #[arg(long, value_enum, default_value_t)]
    pub suite: Suite,
    /// For the cache and c-library suites: traces of alloc and free rows [default: all in the folder `traces`]
    pub traces: Vec<PathBuf>,
    /// For the cache and c-library suites: run only these allocators
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<Allocator>,
    /// For the c-library suite [default: libvramp.so beside this program]
    #[arg(long, value_name = "FILE")]
    pub library: Option<PathBuf>,
    /// For the shapes suite: the seed of its random programs [default: 1]
    #[arg(long)]
    pub seed: Option<u64>,
    /// For the shapes suite: a factor on every size, from 0.01 to 1.5 [default: 1]
    #[arg(long)]
    pub scale: Option<f64>,
    /// Run vramp alone on the simulator, whose times say nothing about a GPU
    #[arg(long, conflicts_with = "only")]
    pub simulated: bool,
    /// For the cache and pinned suites: also write all figures to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Measure one allocator in this process, and write its figures to the --json file
    #[arg(long, hide = true, requires = "json")]
    pub worker: Option<Allocator>,
    /// As --worker, in the pinned suite
    #[arg(long, hide = true, requires = "json")]
    pub pinner: Option<Pinner>,
    /// Be the other process of the ipc suite
    #[arg(long, hide = true)]
    pub ipc_role: Option<Role>,
    /// The worker's compiled shim
    #[arg(long, hide = true)]
    pub shim: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Suite {
    /// The caching allocator, on traces and in loops
    #[default]
    Cache,
    /// The same through the C library, which PyTorch and CuPy use
    CLibrary,
    /// Many kinds of generated work, beside PyTorch's expandable segments
    Shapes,
    /// Typed and growable buffers
    Buffers,
    /// Graph pools
    Graphs,
    /// Pinned host memory
    Pinned,
    /// Sharing between processes
    Ipc,
    /// What recording a trace costs
    Recording,
    /// `vramp replay` and `vramp report` on a million rows and on ten million. It needs no GPU
    LongTraces,
}

impl Args {
    pub fn driver(&self) -> Result<Driver> {
        if self.simulated {
            return Ok(Simulator::new().driver());
        }
        Driver::cuda().context("the benchmark needs a GPU; --simulated runs without")
    }

    /// The allocators to run.
    pub fn allocators(&self) -> &[Allocator] {
        match &self.only[..] {
            _ if self.simulated => &[Allocator::Vramp],
            [] => Allocator::value_variants(),
            only => only,
        }
    }

    pub fn refuse_unused(&self) -> Result<()> {
        let is_cache = self.suite == Suite::Cache;
        let is_plain = self.traces.is_empty() && self.only.is_empty();
        let is_c = self.suite == Suite::CLibrary;
        ensure!(
            is_cache || is_c || is_plain,
            "only the cache and c-library suites take traces or --only"
        );
        ensure!(is_c || self.library.is_none(), "only the c-library suite takes --library");
        let is_unshaped = self.seed.is_none() && self.scale.is_none();
        ensure!(
            self.suite == Suite::Shapes || is_unshaped,
            "only the shapes suite takes --seed or --scale"
        );
        ensure!(
            self.scale.is_none_or(|it| (0.01..=1.5).contains(&it)),
            "--scale is from 0.01 to 1.5"
        );
        let writes_json = is_cache || self.suite == Suite::Pinned || self.worker.is_some();
        ensure!(writes_json || self.json.is_none(), "this suite has no --json");
        Ok(())
    }
}

/// Where the pinned memory comes from.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
pub enum Pinner {
    Vramp,
    VrampRaw,
    HostAlloc,
    Cudarc,
    Torch,
    TorchRegister,
}

/// The other process of the ipc suite.
#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// Writes tickets to its standard output
    Producer,
    /// Reads them from its standard input
    Consumer,
}
