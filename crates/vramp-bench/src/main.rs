//! Runs the vramp allocator beside its peers on the same traces, and prints the tables.
//!
//! Every allocator is driven by the same loops, each in a process of its own.

mod allocator;
mod cache;
mod graphs;
mod ipc;
mod long_traces;
mod markdown;
mod output;
mod pinned;
mod process;
mod recording;
mod sampling;
mod shims;
mod subjects;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use gpu_sys::Driver;
use gpu_sys::sim::Simulator;

use allocator::Allocator;

/// Run the vramp allocator beside its peers. The exit status is 1 if a target is missed
#[derive(Parser)]
struct Args {
    /// What to measure
    #[arg(long, value_enum, default_value_t)]
    suite: Suite,
    /// For the cache suite: traces of alloc and free rows [default: all in the folder `traces`]
    traces: Vec<PathBuf>,
    /// For the cache suite: run only these allocators
    #[arg(long, value_delimiter = ',')]
    only: Vec<Allocator>,
    /// Run vramp alone on the simulator, whose times say nothing about a GPU
    #[arg(long, conflicts_with = "only")]
    simulated: bool,
    /// For the cache and pinned suites: also write all figures to this file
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

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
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

impl Args {
    fn driver(&self) -> Result<Driver> {
        if self.simulated {
            return Ok(Simulator::new().driver());
        }
        Driver::cuda().context("the benchmark needs a GPU; --simulated runs without")
    }

    fn refuse_unused(&self) -> Result<()> {
        let is_cache = self.suite == Suite::Cache;
        let is_plain = self.traces.is_empty() && self.only.is_empty();
        ensure!(is_cache || is_plain, "only the cache suite takes traces or --only");
        let writes_json = is_cache || self.suite == Suite::Pinned || self.worker.is_some();
        ensure!(writes_json || self.json.is_none(), "this suite has no --json");
        Ok(())
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    args.refuse_unused()?;
    let verdict = match args.suite {
        Suite::Cache => cache::run(args),
        Suite::Graphs => graphs::run(&args),
        Suite::Pinned => pinned::run(&args),
        Suite::Ipc => ipc::run(&args),
        Suite::Recording => recording::run(&args),
        Suite::LongTraces => long_traces::run(),
    };
    output::finish().and(verdict)
}
