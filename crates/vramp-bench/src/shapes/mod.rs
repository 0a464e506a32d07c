//! The suite that looks for cliffs: many kinds of work, beside PyTorch's expandable segments.

mod expandable;
mod generators;
mod program;
mod simulated;
mod worker;

use anyhow::{Context, Result, bail};
use device_cache::Config;

use crate::allocator::Allocator;
use crate::args::Args;
use crate::cache::replay::Trace;
use crate::markdown::Bound::{AtLeast, AtMost};
use crate::markdown::{Target, print_table, print_verdicts};
use crate::process::run_worker;
use crate::sampling::median;
use crate::shims::{self, Unbuilt};
use crate::subjects::ours::as_under_pytorch;
use generators::{Generator, SHAPES, TIGHT};
use program::{MIB, Program};
use worker::Figures;

pub fn run(args: &Args) -> Result<()> {
    let traces = SHAPES.iter().map(|&(name, shape)| generate(args, name, shape, args.scale));
    let traces = traces.collect::<Result<Vec<_>>>()?;
    if let (Some(allocator), Some(json)) = (args.worker, &args.json) {
        let figures = worker::measure(allocator, args, &traces)?;
        return Ok(std::fs::write(json, serde_json::to_vec(&figures)?)?);
    }
    args.driver()?;
    let mut targets = compare_simulated(&traces)?;
    targets.push(try_tight_limits(args)?);
    if !args.simulated {
        targets.extend(compare_on_gpu(args, &traces)?);
    }
    print_verdicts(targets)
}

fn generate(args: &Args, name: &str, shape: Generator, scale: Option<f64>) -> Result<Trace> {
    let mut program = Program::new(args.seed.unwrap_or(1), scale.unwrap_or(1.0));
    shape(&mut program);
    program.finish(name)
}

/// Peak memory as a share of what the target allows.
fn share_of_memory_bound(trace: &Trace, ours: f64, peers: f64) -> f64 {
    ours / (1.02 * peers).max(1.02 * trace.peak_requested as f64 + (192 * MIB) as f64)
}

/// How much more a trim leaves than the peer's does, in percent of the peak that was requested.
fn excess_after_trim(trace: &Trace, ours: f64, peers: f64) -> f64 {
    100.0 * (ours - peers) / trace.peak_requested as f64
}

fn worst(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    values.into_iter().reduce(f64::max)
}

fn pair(digits: usize, unit: f64, [ours, peers]: [f64; 2]) -> String {
    format!("{:.digits$} / {:.digits$}", ours / unit, peers / unit)
}

fn compare_simulated(traces: &[Trace]) -> Result<Vec<Target>> {
    let (mut rows, mut memory, mut calls, mut trims) = (vec![], vec![], vec![], vec![]);
    for trace in traces {
        let too_large = || format!("{} does not fit on the simulated GPU", trace.name);
        let ours = simulated::of_vramp(trace, as_under_pytorch()?)?.with_context(too_large)?;
        let in_rust = simulated::of_vramp(trace, Config::new())?.with_context(too_large)?;
        let peer = simulated::of_peer(trace, None).with_context(too_large)?;
        for cost in [&ours, &in_rust] {
            memory.push(share_of_memory_bound(trace, cost.peak_reserved, peer.peak_reserved));
            calls.push(
                cost.driver_calls
                    / (2.0 * peer.driver_calls).max(0.05 * trace.allocations() as f64),
            );
            trims.push(excess_after_trim(trace, cost.after_trim, peer.after_trim));
        }
        let requested = trace.peak_requested as f64;
        rows.push(vec![
            trace.name.clone(),
            pair(3, requested, [ours.peak_reserved, peer.peak_reserved]),
            pair(0, 1.0, [ours.driver_calls, peer.driver_calls]),
            pair(0, MIB as f64, [ours.after_trim, peer.after_trim]),
            format!("{:.3}", in_rust.peak_reserved / requested),
        ]);
    }
    let header = [
        "Shape",
        "Reserved / requested",
        "Driver calls",
        "MiB after a trim",
        "With Rust's defaults",
    ];
    let title = "On the simulator: vramp / a model of expandable segments";
    print_table(title, header.map(Into::into).into(), rows);
    Ok(vec![
        ("Simulator: peak memory / its bound, worst shape", AtMost(1.0), worst(memory)),
        ("Simulator: driver calls / their bound, worst shape", AtMost(1.0), worst(calls)),
        ("Simulator: more than the peer after a trim, % of the peak", AtMost(0.0), worst(trims)),
    ])
}

fn try_tight_limits(args: &Args) -> Result<Target> {
    let (mut rows, mut refusals) = (Vec::new(), 0);
    for &(name, shape, share) in TIGHT {
        // Pages do not scale, so the same share of a smaller limit would be a harder task.
        let trace = generate(args, name, shape, None)?;
        let limit = (trace.peak_requested as f64 / share) as usize;
        let ours = |config: Config| simulated::of_vramp(&trace, config.limit(limit));
        let costs = [ours(as_under_pytorch()?)?, ours(Config::new())?];
        refusals += costs.iter().filter(|cost| cost.is_none()).count();
        let outcomes = costs.into_iter().chain([simulated::of_peer(&trace, Some(limit))]);
        let words = outcomes.map(|cost| cost.map_or("refused", |_| "granted").into());
        rows.push(
            [name.into(), format!("{:.1}%", 100.0 * share)].into_iter().chain(words).collect(),
        );
    }
    let header = ["Shape", "Live / limit", "vramp", "With Rust's defaults", "The peer's model"];
    print_table("On the simulator, under a limit", header.map(Into::into).into(), rows);
    Ok(("Simulator: runs under a limit with a refusal", AtMost(0.0), Some(refusals as f64)))
}

fn compare_on_gpu(args: &Args, traces: &[Trace]) -> Result<Vec<Target>> {
    let folder = tempfile::tempdir()?;
    let shim = match shims::build_all(&[Allocator::TorchExpandable], folder.path()).remove(0) {
        Ok(shim) => shim,
        Err(Unbuilt::Failed(error)) => return Err(error),
        Err(Unbuilt::NotInstalled(what)) => bail!("the peer is needed: {what}"),
    };
    let measure = |allocator, shim| -> Result<Vec<Option<Figures>>> {
        eprintln!("running {allocator}");
        run_worker(args, allocator, shim, folder.path())
    };
    let ours = measure(Allocator::Vramp, None)?;
    let peers = measure(Allocator::TorchExpandable, shim.as_deref())?;

    let (mut rows, mut refused) = (Vec::new(), 0);
    let [mut memory, mut trims, mut first, mut later] = [const { Vec::new() }; 4];
    for (trace, both) in traces.iter().zip(ours.into_iter().zip(peers)) {
        let (Some(ours), Some(peer)) = both else {
            refused += u32::from(both.1.is_some());
            let who = if both.0.is_some() { "the peer" } else { "vramp" };
            rows.push(vec![trace.name.clone(), format!("{who} ran out of memory")]);
            continue;
        };
        let of = |figure: fn(&Figures) -> f64| [figure(&ours), figure(&peer)];
        let (peak, after_trim) =
            (of(|it| it.replayed.peak_reserved as f64), of(|it| it.after_trim as f64));
        let first_ms = of(|it| it.replayed.first_pass_ms);
        let later_ns = of(|it| median(it.replayed.later_passes_ns.clone()));
        memory.push(share_of_memory_bound(trace, peak[0], peak[1]));
        trims.push(excess_after_trim(trace, after_trim[0], after_trim[1]));
        first.push(first_ms[0] / first_ms[1]);
        later.push(later_ns[1] / later_ns[0]);
        rows.push(vec![
            trace.name.clone(),
            pair(3, trace.peak_requested as f64, peak),
            pair(0, MIB as f64, after_trim),
            pair(1, 1.0, first_ms),
            pair(0, 1.0, later_ns),
        ]);
    }
    let header = [
        "Shape",
        "Reserved / requested",
        "MiB after a trim",
        "First pass, ms",
        "Later passes, ns per operation",
    ];
    let title = format!("On {}: vramp / expandable segments", args.driver()?.device(0)?.name());
    print_table(&title, header.map(Into::into).into(), rows);
    Ok(vec![
        ("Shapes that only vramp refuses", AtMost(0.0), Some(refused.into())),
        ("Peak memory / its bound, worst shape", AtMost(1.0), worst(memory)),
        ("More than the peer after a trim, % of the peak", AtMost(0.0), worst(trims)),
        ("First pass / the peer's, worst shape", AtMost(1.5), worst(first)),
        (
            "Later passes, times faster, worst shape",
            AtLeast(1.0),
            later.into_iter().reduce(f64::min),
        ),
    ])
}
