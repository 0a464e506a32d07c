// Layers, lowest first. A module imports only from the lines above its own.
// 1. allocator, output, sampling, subjects
// 2. args, markdown, shims
// 3. buffers, ipc, long_traces, process, recording
// 4. cache, graphs, pinned
// 5. c_library, shapes

//! Runs the vramp allocator beside its peers on the same traces, and prints the tables.
//!
//! Every allocator is driven by the same loops, each in a process of its own.

mod allocator;
mod args;
mod buffers;
mod c_library;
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
mod shapes;
mod shims;
mod subjects;

use anyhow::Result;
use clap::Parser;

use args::{Args, Suite};

fn main() -> Result<()> {
    let args = Args::parse();
    args.refuse_unused()?;
    let verdict = match args.suite {
        Suite::Cache => cache::run(args),
        Suite::CLibrary => c_library::run(args),
        Suite::Shapes => shapes::run(&args),
        Suite::Buffers => buffers::run(&args),
        Suite::Graphs => graphs::run(&args),
        Suite::Pinned => pinned::run(&args),
        Suite::Ipc => ipc::run(&args),
        Suite::Recording => recording::run(&args),
        Suite::LongTraces => long_traces::run(),
    };
    output::finish().and(verdict)
}
