//! How the time of `vramp compare` grows with a trace that has N streams or pools, and as many calls
//! that act on the whole cache. Four times N should take four times as long, and not sixteen.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::cost::median_cost;
use crate::markdown::print_table;

const COUNTS: [usize; 2] = [500, 2000];

/// Rows of a trace with a name, in which `#` stands for a number from 1 to N.
type Rows = (&'static str, &'static str);

const CROWDS: [Rows; 5] = [
    ("Streams", "alloc,#,4096,#,"),
    ("Named pools", "pool,#,,,\nalloc,#,4096,0,#"),
    ("Named pools, closed", "pool,#,,,\nalloc,#,4096,0,#\nfree,#,4096,0,\nclose,,,,#"),
    ("Graph pools", "private,#,,,\nbegin,,,0,#\nalloc,#,4096,0,#\nfinish,,,0,#"),
    (
        "Graph pools, closed",
        "private,#,,,\nbegin,,,0,#\nalloc,#,4096,0,#\nfree,#,4096,0,\nfinish,,,0,#\nclose,,,,#",
    ),
];
/// It ends with the pools that the calls use, and a block beside which the whole limit cannot be had.
const HEADER: &str = "op,id,bytes,stream,pool\nversion,2,,,\nprivate,9998,,,\nregion,9999,,,\nalloc,9999,4096,0,9999";
const CALLS: [Rows; 5] = [
    ("No call", ""),
    ("Captures", "begin,,,0,9998\nalloc,0,4096,0,9998\nfree,0,4096,0,\nfinish,,,0,9998"),
    ("Trims", "alloc,0,3145728,0,\nfree,0,3145728,0,\ntrim,,,,"),
    ("Sleeps", "alloc,0,4096,0,9999\nsleep,,,,9999\nwake,,,,9999\nfree,0,4096,0,"),
    ("Refusals", "alloc,0,17179869184,0,\nfree,0,17179869184,0,"),
];

/// The most that the CPU time has grown from the first of [`COUNTS`] to the second.
#[derive(Default)]
pub struct Growth {
    pub without_refusals: f64,
    pub with_refusals: f64,
}

/// Prints the table. `compare` reads the file `trace`, which this writes.
pub fn run(compare: &mut Command, trace: &Path) -> Result<Growth> {
    compare.args(["--limit", "16GiB"]);
    let (mut worst, mut table) = (Growth::default(), Vec::new());
    for (crowd, crowd_rows) in CROWDS {
        eprintln!("running {crowd}");
        let mut line = vec![crowd.to_owned()];
        for (call, call_rows) in CALLS {
            let [few, many] = COUNTS.map(|count| {
                std::fs::write(trace, trace_of(count, [crowd_rows, call_rows]))?;
                anyhow::Ok(median_cost(compare)?.cpu_seconds)
            });
            let (few, many) = (few?, many?);
            let worst = match call {
                "Refusals" => &mut worst.with_refusals,
                _ => &mut worst.without_refusals,
            };
            *worst = worst.max(many / few);
            line.push(format!("{many:.2} ({:.1} x)", many / few));
        }
        table.push(line);
    }
    let [few, many] = COUNTS;
    let title = format!("Compare: CPU seconds for {many} of each, and the growth from {few}");
    let header = [""].into_iter().chain(CALLS.map(|(name, _)| name));
    print_table(&title, header.map(Into::into).collect(), table);
    Ok(worst)
}

fn trace_of(count: usize, parts: [&str; 2]) -> String {
    let repeated =
        |rows: &str| Vec::from_iter((1..=count).map(|it| rows.replace('#', &it.to_string())));
    format!("{HEADER}\n{}\n", parts.map(repeated).concat().join("\n"))
}
