//! The cache's targets, judged on one run.

use anyhow::Result;

use super::figures::{Figures, Replayed, Run, Threaded, TraceFigures, geometric_mean};
use crate::allocator::Allocator;
use crate::markdown::{Bound, Target, print_verdicts};
use crate::output::print_line;

const MIB: f64 = (1 << 20) as f64;
/// The bundled trace whose ten steps all have the same shapes.
const FIXED_SHAPES: &str = "gpt2_fixed";

pub fn judge(run: &Run) -> Result<()> {
    let Some(ours) = run.of(Allocator::Vramp) else { return Ok(()) };
    if run.measured.len() < <Allocator as clap::ValueEnum>::value_variants().len() {
        print_line("\nNot every peer ran, so the comparisons are incomplete.");
    }
    print_verdicts(targets(run, ours).into_iter().chain(stream_targets(run, ours)))
}

fn most_reserved(replayed: &Replayed) -> f64 {
    replayed.peak_reserved.max(replayed.final_reserved) as f64
}

fn excess_mib(trace: &TraceFigures, replayed: &Replayed) -> f64 {
    (most_reserved(replayed) - 1.02 * trace.peak_requested as f64) / MIB
}

fn targets(run: &Run, ours: &Figures) -> Vec<Target> {
    use Bound::{AtLeast, AtMost};
    // One trace that we did not complete leaves every figure over traces unmeasured.
    let traces: Vec<(usize, &TraceFigures, &Replayed)> = (ours.traces.iter().enumerate())
        .map(|(index, trace)| Some((index, trace, trace.replayed.as_ref()?)))
        .collect::<Option<_>>()
        .unwrap_or_default();
    let single_stream = || traces.iter().filter(|(_, trace, _)| trace.streams == 1);
    let speedups = || {
        traces.iter().filter_map(|&(index, _, it)| {
            let peers = run.peers().filter_map(|peer| peer.traces[index].replayed.as_ref());
            Some(peers.map(Replayed::later_ns).reduce(f64::min)? / it.later_ns())
        })
    };
    let first_passes = traces.iter().filter_map(|&(index, _, it)| {
        let peer = run.of(Allocator::TorchExpandable)?.traces[index].replayed.as_ref()?;
        Some(it.first_pass_ms / peer.first_pass_ms)
    });
    let pair = |ns: fn(&Figures) -> f64| Some(run.peers().map(ns).reduce(f64::min)? / ns(ours));
    let fixed_shapes = traces.iter().find(|(_, trace, _)| trace.name == FIXED_SHAPES);
    let last_call = fixed_shapes.and_then(|(.., it)| Some(it.driver_calls.as_ref()?.last_at));
    let scale = ours.scale.as_ref();
    let slowdown =
        scale.map(|it| [it.few_sizes_ns, it.many_sizes_ns].map(|[few, many]| many / few));
    vec![
        (
            "MiB reserved beyond 1.02 x requested, worst single-stream trace",
            AtMost(192.0),
            single_stream().map(|(_, trace, it)| excess_mib(trace, it)).reduce(f64::max),
        ),
        (
            "Reserved / requested, geometric mean of those",
            AtMost(1.025),
            geometric_mean(
                single_stream()
                    .map(|(_, trace, it)| most_reserved(it) / trace.peak_requested as f64),
            ),
        ),
        (
            "Hot small pair, times faster than the fastest peer",
            AtLeast(10.0),
            pair(|it| it.small_pair_ns),
        ),
        (
            "Hot large pair, times faster than the fastest peer",
            AtLeast(10.0),
            pair(|it| it.large_pair_ns),
        ),
        ("Later passes, times faster, geometric mean", AtLeast(3.0), geometric_mean(speedups())),
        ("Later passes, times faster, worst trace", AtLeast(1.0), speedups().reduce(f64::min)),
        ("First pass / torch-expandable, worst trace", AtMost(1.0), first_passes.reduce(f64::max)),
        ("Share of gpt2_fixed's first pass before its last driver call", AtMost(0.3), last_call),
        (
            "Time at a million blocks / at a thousand, worse case",
            AtMost(3.0),
            slowdown.map(|[few, many]| few.max(many)),
        ),
        ("Host bytes per block", AtMost(128.0), scale.map(|it| it.host_bytes_per_block)),
    ]
}

fn stream_targets(run: &Run, ours: &Figures) -> Vec<Target> {
    use Bound::{AtLeast, AtMost};
    let excess = ours
        .traces
        .iter()
        .filter(|trace| trace.streams > 1)
        .filter_map(|trace| Some(excess_mib(trace, trace.replayed.as_ref()?)));
    let busy = |figures: &Figures| Some(figures.busy.as_ref()?.ratio);
    let beside_driver = busy(ours).zip(run.of(Allocator::DriverPool).and_then(busy));
    let lead = |pairs: fn(&Threaded) -> f64| {
        Some(
            pairs(&ours.threaded)
                / run.peers().map(|peer| pairs(&peer.threaded)).reduce(f64::max)?,
        )
    };
    let launches = ours.launches.as_ref();
    let added = |time: f64, base: f64| (time / base - 1.0) * 100.0;
    vec![
        (
            "MiB beyond 1.02 x requested, several streams, idle GPU",
            AtMost(192.0),
            excess.reduce(f64::max),
        ),
        (
            "Busy GPU: reserved / the driver pool's",
            AtMost(1.0),
            beside_driver.map(|(ours, theirs)| ours / theirs),
        ),
        (
            "Busy GPU with waits: reserved / requested",
            AtMost(1.15),
            ours.busy_with_waits.as_ref().map(|it| it.ratio),
        ),
        (
            "Threads with a stream each, times the best peer",
            AtLeast(100.0),
            lead(|it| it.stream_each),
        ),
        ("Threads on one stream, times the best peer", AtLeast(1.0), lead(|it| it.one_stream)),
        (
            "Frees from another thread, times the best peer",
            AtLeast(1.0),
            lead(|it| it.freed_elsewhere),
        ),
        (
            "% that allocating adds to a launch on a kept buffer",
            AtMost(2.0),
            launches.map(|it| added(it.fresh_buffer_ns, it.kept_buffer_ns)),
        ),
        (
            "% that it adds to a launch on a bare pointer",
            AtMost(2.0),
            launches.map(|it| added(it.fresh_buffer_ns, it.bare_pointer_ns)),
        ),
        (
            "% that it adds to four overlapping streams",
            AtMost(1.0),
            launches.map(|it| added(it.overlap_fresh_ms, it.overlap_kept_ms)),
        ),
    ]
}
