//! The suite for the caching allocator.

mod busy;
pub mod figures;
mod launches;
pub mod pairs;
pub mod replay;
mod scale;
mod tables;
mod targets;
pub mod threads;
mod worker;

use anyhow::{Context, Result, ensure};

use crate::args::Args;
use crate::process::run_worker;
use crate::shims;
use figures::Run;

/// With none named, it names and loads all in the folder `traces`.
pub fn load_traces(args: &mut Args) -> Result<Vec<replay::Trace>> {
    if args.traces.is_empty() {
        let folder =
            std::fs::read_dir("traces").context("no traces given, and no folder `traces`")?;
        args.traces = folder.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        args.traces.retain(|path| path.to_string_lossy().contains(".csv"));
        args.traces.sort();
    }
    args.traces.iter().map(|path| replay::Trace::load(path)).collect()
}

pub fn run(mut args: Args) -> Result<()> {
    let traces = load_traces(&mut args)?;
    if let (Some(allocator), Some(json)) = (args.worker, &args.json) {
        let figures = worker::measure(allocator, &args, &traces)?;
        return Ok(std::fs::write(json, serde_json::to_vec(&figures)?)?);
    }

    let allocators = args.allocators();
    args.driver()?;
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
    if let Some(json) = &args.json {
        std::fs::write(json, serde_json::to_vec_pretty(&run)?)?;
    }
    let verdict = if args.simulated { Ok(()) } else { targets::judge(&run) };
    ensure!(run.failed.is_empty(), "an allocator failed");
    verdict
}
