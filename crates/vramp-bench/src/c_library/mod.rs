//! The suite for the C library, beside the same peers as the cache's.

mod library;
mod scale;
mod worker;

use anyhow::{Result, bail};

use crate::allocator::Allocator;
use crate::args::Args;
use crate::cache::load_traces;
use crate::markdown::Bound::{AtLeast, AtMost};
use crate::markdown::{print_table, print_verdicts};
use crate::output::print_line;
use crate::process::run_worker;
use crate::shims::{self, Unbuilt};
use worker::{Figures, THREAD_COUNTS};

pub fn run(mut args: Args) -> Result<()> {
    let traces = load_traces(&mut args)?;
    if let (Some(allocator), Some(json)) = (args.worker, &args.json) {
        let figures = worker::measure(allocator, &args, &traces)?;
        return Ok(std::fs::write(json, serde_json::to_vec(&figures)?)?);
    }

    args.driver()?;
    let library =
        args.library.clone().unwrap_or(std::env::current_exe()?.with_file_name("libvramp.so"));
    if args.allocators().contains(&Allocator::Vramp) && !library.is_file() {
        bail!("{} is missing: build the crate vramp-c, or pass --library", library.display());
    }
    let (folder, mut measured) = (tempfile::tempdir()?, Vec::<(Allocator, Figures)>::new());
    for (&allocator, shim) in
        args.allocators().iter().zip(shims::build_all(args.allocators(), folder.path()))
    {
        eprintln!("running {allocator}");
        let shim = match shim {
            Ok(_) if allocator == Allocator::Vramp => Some(library.clone()),
            Ok(shim) => shim,
            Err(Unbuilt::Failed(error)) => bail!("{allocator}: {error:#}"),
            Err(Unbuilt::NotInstalled(what)) => {
                print_line(format!("{allocator}: skipped, {what}"));
                continue;
            }
        };
        measured.push((allocator, run_worker(&args, allocator, shim.as_deref(), folder.path())?));
    }

    let row = |label: &str, cell: &dyn Fn(&(Allocator, Figures)) -> String| {
        [label.to_string()].into_iter().chain(measured.iter().map(cell)).collect::<Vec<_>>()
    };
    let mut rows = Vec::from_iter(traces.iter().enumerate().map(|(index, trace)| {
        row(&format!("{}, ns per operation", trace.name), &|(_, it)| {
            format!("{:.0}", it.later_ns[index])
        })
    }));
    rows.push(row("Hot pair, ns", &|(_, it)| format!("{:.1}", it.pair_ns)));
    for (index, count) in THREAD_COUNTS.into_iter().enumerate() {
        let label = format!("{count} threads, a stream each, M pairs/s");
        rows.push(row(&label, &|(_, it)| format!("{:.2}", it.pairs_per_second[index] / 1e6)));
    }
    print_table("Through the C library", row("Case", &|(name, _)| name.to_string()), rows);

    let Some((_, ours)) = measured.iter().find(|(it, _)| *it == Allocator::Vramp) else {
        return Ok(());
    };
    let header = ["Case".into(), scale::COUNTS[0].to_string(), scale::COUNTS[1].to_string()];
    let rows = ours
        .by_count
        .iter()
        .map(|(case, [few, many])| vec![case.clone(), format!("{few:.0}"), format!("{many:.0}")]);
    print_table("The C library by the number of blocks, ns", header.into(), rows);
    if args.simulated {
        return Ok(());
    }

    let peers = || measured.iter().filter(|(it, _)| *it != Allocator::Vramp).map(|(_, it)| it);
    let lead = |ns: &dyn Fn(&Figures) -> f64| Some(peers().map(ns).reduce(f64::min)? / ns(ours));
    let on_traces = (0..traces.len()).filter_map(|index| lead(&|it| it.later_ns[index]));
    let slowdown = ours.by_count.iter().map(|(_, [few, many])| many / few).reduce(f64::max);
    let [four, sixteen] = ours.pairs_per_second.map(|pairs| Some(pairs / 1e6));
    print_verdicts([
        (
            "Repeated traces, times faster than the fastest peer, worst trace",
            AtLeast(10.0),
            on_traces.reduce(f64::min),
        ),
        ("Hot pair, times faster than the fastest peer", AtLeast(15.0), lead(&|it| it.pair_ns)),
        ("4 threads, million pairs a second", AtLeast(50.0), four),
        ("16 threads, million pairs a second", AtLeast(200.0), sixteen),
        ("Time with many blocks / with few, worst case", AtMost(2.0), slowdown),
    ])
}
