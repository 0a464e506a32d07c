//! What recording a trace adds to a hot pair.
//!
//! Each round ends with a flush, so its time covers formatting and writing too.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use device_cache::{Config, DeviceCache};
use gpu_sys::Stream;

use crate::args::Args;
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::output::print_line;
use crate::sampling::{ROUND, median};

const BATCH: usize = 10_000;
const ROUNDS: usize = 21;
const LEAST_BYTES: [usize; 2] = [4 << 10, 2 << 20];

pub fn run(args: &Args) -> Result<()> {
    let device = &args.driver()?.device(0)?;
    let (stream, plain) = (&device.new_stream()?, DeviceCache::with_config(device, Config::new())?);
    // The cases take turns, so that a drift in the machine's speed falls on all alike.
    let (mut alone, mut beside, mut on) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        alone.push(pairs_ns(&plain, stream)?);
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("trace.csv");
        let recording = DeviceCache::with_config(device, Config::new().record(&path))?;
        beside.push(pairs_ns(&plain, stream)?);
        on.push(pairs_ns(&recording, stream)?);
        let rows = 2 * recording.stats().allocations;
        ensure!(path.metadata()?.len() > 16 * rows, "the trace lacks rows");
    }

    print_line(format!("Device: {}", device.name()));
    let cases = [("Off", &alone), ("Off, on in another cache", &beside), ("On", &on)];
    let rows = cases.map(|(case, rounds)| {
        let [small, large] = medians(rounds);
        vec![case.into(), format!("{small:.1}"), format!("{large:.1}")]
    });
    let header = ["Recording", "4 to 32 KiB, ns", "2 to 16 MiB, ns"];
    print_table("Hot alloc + free", header.map(Into::into).into(), rows);
    if !args.simulated {
        let added = |to: &[[f64; 2]]| {
            let differences =
                to.iter().zip(&alone).map(|(to, off)| [to[0] - off[0], to[1] - off[1]]);
            let [small, large] = medians(&Vec::from_iter(differences));
            Some(small.max(large))
        };
        print_verdicts([
            ("ns that recording adds to a hot pair", Bound::AtMost(100.0), added(&on)),
            ("ns that it adds to one in another cache", Bound::AtMost(2.0), added(&beside)),
        ])?;
    }
    Ok(())
}

/// For each size, over all rounds.
fn medians(rounds: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|size| median(rounds.iter().map(|round| round[size]).collect()))
}

/// Nanoseconds for a small pair and for a large one.
fn pairs_ns(cache: &DeviceCache, stream: &Stream) -> Result<[f64; 2]> {
    let instance = cache.instance(stream)?;
    let round = |least_bytes: usize| {
        let (start, mut pairs) = (Instant::now(), 0);
        while start.elapsed() < ROUND / 2 {
            for index in 0..BATCH {
                black_box(instance.alloc(black_box(least_bytes << (index % 4)))?.ptr());
            }
            pairs += BATCH;
        }
        cache.flush_recording()?;
        Ok(start.elapsed().as_nanos() as f64 / pairs as f64)
    };
    let [small, large] = LEAST_BYTES.map(|least_bytes| -> Result<f64> {
        // So that no timed pair has to map memory.
        drop(instance.alloc(least_bytes << 3)?);
        round(least_bytes)
    });
    Ok([small?, large?])
}
