//! How the time and memory of `vramp replay`, `compare` and `report` grow with a trace's rows, blocks, streams and pools.

mod cost;
mod crowded;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::markdown::{Bound, print_table, print_verdicts};
use cost::{Cost, median_cost};

const USUAL: Shape = Shape { rows: 1_000_000, live: 2_000, streams: 4, pools: 1 };
/// Each after the first shows what one of its numbers adds.
const SHAPES: [Shape; 8] = [
    USUAL,
    Shape { rows: 10_000_000, ..USUAL },
    Shape { live: 20_000, ..USUAL },
    Shape { live: 200_000, ..USUAL },
    Shape { streams: 256, ..USUAL },
    Shape { streams: 4096, ..USUAL },
    Shape { pools: 256, ..USUAL },
    Shape { pools: 4096, ..USUAL },
];
/// What the blocks are scaled to add up to, about.
const LIVE_BYTES: usize = 8 << 30;

#[derive(Clone, Copy, Debug)]
struct Shape {
    rows: u64,
    live: usize,
    streams: u64,
    /// The cache itself is one of them.
    pools: u64,
}

pub fn run() -> Result<()> {
    let vramp = std::env::current_exe()?.with_file_name("vramp");
    ensure!(vramp.exists(), "{} is missing; build it with the same profile", vramp.display());
    let folder = tempfile::tempdir()?;
    let trace = folder.path().join("trace.csv");
    let page = folder.path().join("page.html");
    let command = |name| {
        let mut command = Command::new(&vramp);
        command.args([name, "--backend", "sim"]).arg(&trace);
        command.env_remove("VRAMP_CONF").stdout(Stdio::null());
        command
    };
    let crowded = crowded::run(&mut command("compare"), &trace)?;
    let (mut replays, mut reports) = (Vec::new(), Vec::new());
    for shape in SHAPES {
        eprintln!("running {shape:?}");
        write_trace(&trace, shape)?;
        replays.push(median_cost(&mut command("replay"))?);
        reports.push(median_cost(command("report").arg("-o").arg(&page))?);
    }
    print_costs("Replay on the simulator", &replays);
    print_costs("Report", &reports);
    let growth = |of: fn(&Cost) -> f64| Some(of(&replays[1]) / of(&replays[0]));
    let sixteenfold =
        |index: usize| Some(reports[index + 1].cpu_seconds / reports[index].cpu_seconds);
    print_verdicts([
        ("Replay, ten times the rows: time", Bound::AtMost(12.0), growth(|it| it.seconds)),
        ("The same: CPU time", Bound::AtMost(12.0), growth(|it| it.cpu_seconds)),
        ("The same: memory", Bound::AtMost(1.5), growth(|it| it.resident_mib)),
        ("Report on a million rows, seconds", Bound::AtMost(5.0), Some(reports[0].seconds)),
        ("Report on ten million rows, seconds", Bound::AtMost(50.0), Some(reports[1].seconds)),
        ("Report, 16 times the streams: CPU time", Bound::AtMost(2.0), sixteenfold(4)),
        ("Report, 16 times the pools: CPU time", Bound::AtMost(2.0), sixteenfold(6)),
        (
            "Compare, 4 times the streams or pools and calls: CPU time",
            Bound::AtMost(8.0),
            Some(crowded.without_refusals),
        ),
        ("The same, where the calls are refused", Bound::AtMost(8.0), Some(crowded.with_refusals)),
    ])
}

/// `costs` are those of [`SHAPES`].
fn print_costs(title: &str, costs: &[Cost]) {
    let row = |(shape, cost): (&Shape, &Cost)| {
        let figures =
            [cost.seconds, cost.cpu_seconds, cost.resident_mib].map(|it| format!("{it:.2}"));
        let counts = [shape.rows, shape.live as u64, shape.streams, shape.pools];
        counts.map(|it| it.to_string()).into_iter().chain(figures).collect()
    };
    let header =
        ["Rows", "Live blocks", "Streams", "Pools", "Seconds", "CPU seconds", "Peak resident, MiB"];
    print_table(title, header.map(Into::into).into(), SHAPES.iter().zip(costs).map(row));
}

/// Blocks of random sizes and lifetimes on several streams, some used across them. No id recurs.
fn write_trace(path: &Path, Shape { rows, live, streams, pools }: Shape) -> Result<()> {
    let (mut out, mut random) = (BufWriter::new(File::create(path)?), fastrand::Rng::with_seed(1));
    writeln!(out, "op,id,bytes,stream,pool\nversion,2,,,")?;
    (1..pools).try_for_each(|pool| writeln!(out, "pool,{pool},,,"))?;
    let mut blocks: Vec<(u64, usize, u64)> = Vec::new();
    for row in 0..rows {
        if blocks.len() < live {
            let longest = (8 * LIVE_BYTES / live) >> random.u32(..8);
            let (bytes, stream) = (random.usize(1..=longest), random.u64(..streams));
            blocks.push((row, bytes, stream));
            writeln!(out, "alloc,{row},{bytes},{stream},{}", row % pools)?;
        } else if random.u32(..20) == 0 {
            writeln!(out, "use,{},,{},", blocks[random.usize(..live)].0, random.u64(..streams))?;
        } else {
            let (id, bytes, stream) = blocks.swap_remove(random.usize(..live));
            writeln!(out, "free,{id},{bytes},{stream},")?;
        }
    }
    Ok(out.flush()?)
}
