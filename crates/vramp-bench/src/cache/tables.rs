//! The figures as Markdown tables.

use super::figures::{Figures, Launches, Replayed, Run, Threaded, TraceFigures};
use super::threads::THREADS;
use crate::allocator::Allocator;
use crate::markdown::print_table;
use crate::output::print_line;

pub fn print(run: &Run) {
    if let Some((_, first)) = run.measured.first() {
        print_line(format!("Device: {}", first.device));
        let by_trace = |title, cell| print_by_trace(run, first, title, cell);
        by_trace("Peak reserved / peak requested", |trace, it| ratio(it.peak_reserved, trace));
        by_trace("Later passes, ns per operation", |_, it| format!("{:.0}", it.later_ns()));
        by_trace("First pass, ms", |_, it| format!("{:.1}", it.first_pass_ms));
        print_pairs(run);
        print_busy(run);
    }
    if let Some(ours) = run.of(Allocator::Vramp) {
        print_ours(ours);
    }
    print_line("");
    run.skipped
        .iter()
        .for_each(|(allocator, why)| print_line(format!("{allocator}: skipped, {why}")));
    run.failed
        .iter()
        .for_each(|(allocator, why)| print_line(format!("{allocator}: FAILED, {why}")));
}

fn ratio(reserved: usize, trace: &TraceFigures) -> String {
    format!("{:.3}", reserved as f64 / trace.peak_requested as f64)
}

fn row(run: &Run, label: &str, cell: impl Fn(Allocator, &Figures) -> String) -> Vec<String> {
    let cells = run.measured.iter().map(|(allocator, figures)| cell(*allocator, figures));
    [label.to_string()].into_iter().chain(cells).collect()
}

fn print_by_trace(
    run: &Run,
    first: &Figures,
    title: &str,
    cell: fn(&TraceFigures, &Replayed) -> String,
) {
    let rows = first.traces.iter().enumerate().map(|(index, trace)| {
        row(run, &trace.name, |_, figures| match &figures.traces[index].replayed {
            Some(replayed) => cell(trace, replayed),
            None => "out of memory".into(),
        })
    });
    print_table(title, row(run, "Trace", |allocator, _| allocator.to_string()), rows);
}

fn print_pairs(run: &Run) {
    let millions = |label: &str, pairs: fn(&Threaded) -> f64| {
        row(run, &format!("{label}, M pairs/s"), |_, it| {
            format!("{:.2}", pairs(&it.threaded) / 1e6)
        })
    };
    let rows = [
        row(run, "4 to 32 KiB, ns", |_, it| format!("{:.1}", it.small_pair_ns)),
        row(run, "2 to 16 MiB, ns", |_, it| format!("{:.1}", it.large_pair_ns)),
        millions(&format!("{THREADS} threads, a stream each"), |it| it.stream_each),
        millions(&format!("{THREADS} threads, one stream"), |it| it.one_stream),
        millions("Freed by another thread", |it| it.freed_elsewhere),
    ];
    print_table("Hot alloc + free", row(run, "Case", |allocator, _| allocator.to_string()), rows);
}

fn print_busy(run: &Run) {
    let named = run.measured.iter().flat_map(|(allocator, it)| {
        [
            (allocator.to_string(), &it.busy),
            (format!("{allocator}, reuse:wait"), &it.busy_with_waits),
        ]
    });
    let all: Vec<_> = named.filter_map(|(name, busy)| Some((name, busy.as_ref()?))).collect();
    let Some((_, first)) = all.first() else { return };
    let rows = all.iter().map(|(name, busy)| {
        let runs: Vec<_> = busy.ratios.iter().map(|ratio| format!("{ratio:.2}")).collect();
        vec![
            name.clone(),
            format!("{:.3}", busy.ratio),
            runs.join(", "),
            format!("{:.0}%", busy.behind * 100.0),
        ]
    });
    let header = [
        "Allocator",
        "Peak reserved / requested",
        "Each run",
        "Stream changes with the GPU behind",
    ];
    print_table(&format!("{} on a busy GPU", first.trace), header.map(Into::into).into(), rows);
}

fn print_launches(launches: &Launches) {
    let rows = [
        ("Launch on a bare pointer, ns", launches.bare_pointer_ns),
        ("Launch on a kept typed buffer, ns", launches.kept_buffer_ns),
        ("Alloc, launch, drop, ns", launches.fresh_buffer_ns),
        ("The same with cudarc's own allocation, ns", launches.fresh_cudarc_slice_ns),
        ("Four streams with kept buffers, µs", launches.overlap_kept_ms * 1e3),
        ("Four streams that allocate at each step, µs", launches.overlap_fresh_ms * 1e3),
    ];
    let rows = rows.map(|(label, time)| vec![label.into(), format!("{time:.0}")]);
    print_table("vramp, with real launches", vec!["Case".into(), "Time".into()], rows);
}

fn print_ours(ours: &Figures) {
    let header = [
        "Trace",
        "ns per operation, passes 2 on",
        "Driver calls, passes 1 on",
        "Last call in pass 1",
        "Reserved / requested at the end",
    ];
    let rows = ours.traces.iter().filter_map(|trace| {
        let replayed = trace.replayed.as_ref()?;
        let calls = replayed.driver_calls.as_ref()?;
        let times: Vec<_> = replayed.later_passes_ns.iter().map(|ns| format!("{ns:.0}")).collect();
        let counts: Vec<_> = calls.per_pass.iter().map(u64::to_string).collect();
        let last = format!("at {:.0}%", calls.last_at * 100.0);
        Some(vec![
            trace.name.clone(),
            times.join(", "),
            counts.join(", "),
            last,
            ratio(replayed.final_reserved, trace),
        ])
    });
    print_table("vramp, pass by pass", header.map(Into::into).into(), rows);

    ours.launches.iter().for_each(print_launches);
    if let Some(scale) = &ours.scale {
        let times = |label: &str, [few, many]: [f64; 2]| {
            vec![label.into(), format!("{few:.1}"), format!("{many:.1}")]
        };
        let rows = [
            times("8 sizes, ns per operation", scale.few_sizes_ns),
            times("128 sizes, ns per operation", scale.many_sizes_ns),
            vec![
                "Host bytes per block".into(),
                String::new(),
                format!("{:.0}", scale.host_bytes_per_block),
            ],
        ];
        print_table(
            "vramp, by live blocks",
            ["Case", "1,000", "1,000,000"].map(Into::into).into(),
            rows,
        );
    }
}
