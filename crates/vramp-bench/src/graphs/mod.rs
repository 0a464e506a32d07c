//! The suite for graph pools.

mod churn;
mod launches;
mod memory;
mod replays;
mod steps;

use anyhow::Result;
use device_cache::{Config, DeviceCache};

use crate::allocator::Allocator;
use crate::args::Args;
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::output::print_line;
use crate::process::run_worker;
use crate::shims;
use memory::Held;

const MIB: f64 = (1 << 20) as f64;

pub fn run(args: &Args) -> Result<()> {
    let device = args.driver()?.device(0)?;
    if let (Some(_), Some(json)) = (args.worker, &args.json) {
        let held = memory::measure(&device, args.shim.as_deref())?;
        return Ok(std::fs::write(json, serde_json::to_vec(&held)?)?);
    }
    print_line(format!("Device: {}", device.name()));
    let ours = print_memory(args)?;
    if args.simulated {
        return Ok(());
    }
    let cache = DeviceCache::with_config(&device, Config::new())?;
    let (times, left) = (launches::measure(&cache)?, churn::measure(&cache)?);
    let differing = replays::count_differing(&cache)?;
    let row = |name: &str, ns: f64| vec![name.into(), format!("{ns:.1}")];
    let rows = [
        row("Bare cuGraphLaunch", times.bare_launch),
        row("Graph::launch", times.launch),
        row("The same, on another stream than its buffers'", times.launch_elsewhere),
        row("Hot pair, no graph", times.pair_without_graphs),
        row("Hot pair, with a graph that keeps a buffer of the stream", times.pair_with_graphs),
        row("Hot pair, while another stream is captured", times.pair_beside_capture),
        row("Pair inside a capture", times.pair_in_capture),
    ];
    print_table("Host time", ["Case", "ns"].map(Into::into).into(), rows);

    let excess = ours.iter().map(|it| (it.reserved as f64 - 1.02 * it.largest as f64) / MIB);
    let added = |time: f64, base: f64| Some((time / base - 1.0) * 100.0);
    print_verdicts([
        (
            "MiB held beyond 1.02 x the largest graph, worst case",
            Bound::AtMost(2.0),
            excess.reduce(f64::max),
        ),
        (
            "% that our API adds to a bare launch",
            Bound::AtMost(5.0),
            added(times.launch, times.bare_launch),
        ),
        (
            "% that a live graph adds to the hot pair",
            Bound::AtMost(2.0),
            added(times.pair_with_graphs, times.pair_without_graphs),
        ),
        ("MiB not returned after 1,000 rounds", Bound::AtMost(0.0), Some(left.bytes as f64 / MIB)),
        ("Pools left after them", Bound::AtMost(0.0), Some(left.pools as f64)),
        (
            "Of 1,000 replays, those that differ from eager",
            Bound::AtMost(0.0),
            Some(differing as f64),
        ),
    ])
}

/// Measures each allocator in a process of its own, and returns vramp's figures.
fn print_memory(args: &Args) -> Result<Vec<Held>> {
    let all = [Allocator::Vramp, Allocator::Torch, Allocator::TorchExpandable];
    let (allocators, folder) = (&all[..if args.simulated { 1 } else { 3 }], tempfile::tempdir()?);
    let mut columns: Vec<(Allocator, Vec<Held>)> = Vec::new();
    for (&allocator, shim) in allocators.iter().zip(shims::build_all(allocators, folder.path())) {
        match shim {
            Ok(shim) => columns
                .push((allocator, run_worker(args, allocator, shim.as_deref(), folder.path())?)),
            Err(shims::Unbuilt::NotInstalled(why)) => {
                print_line(format!("{allocator}: skipped, {why}"))
            }
            Err(shims::Unbuilt::Failed(error)) => return Err(error),
        }
    }
    let rows = columns[0].1.iter().enumerate().map(|(index, ours)| {
        let ratio = |held: &Held| format!("{:.3}", held.reserved as f64 / held.largest as f64);
        let ratios = columns.iter().map(|(_, column)| ratio(&column[index]));
        [ours.case.clone(), format!("{:.0}", ours.largest as f64 / MIB)]
            .into_iter()
            .chain(ratios)
            .collect()
    });
    let names = columns.iter().map(|(allocator, _)| allocator.to_string());
    let header = ["Case".into(), "Largest, MiB".into()].into_iter().chain(names).collect();
    print_table("Seven graphs in one pool: memory held / the largest graph's peak", header, rows);
    Ok(columns.swap_remove(0).1)
}
