//! What recording a trace adds to a hot pair.
//!
//! Each round ends with a flush, so its time covers formatting and writing too.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use device_cache::{Config, DeviceCache};
use gpu_sys::Stream;

use crate::Args;
use crate::markdown::{Bound, print_table, print_verdicts};
use crate::sampling::{ROUND, median};

const BATCH: usize = 10_000;
const ROUNDS: usize = 21;
const LEAST_BYTES: [usize; 2] = [4 << 10, 2 << 20];

pub fn run(args: &Args) -> Result<()> {
    let device = &args.driver()?.device(0)?;
    let (stream, plain) = (&device.new_stream()?, DeviceCache::with_config(device, Config::new())?);
    // The cases take turns, so that a drift in the machine's speed falls on all alike.
    let round = |_| {
        let (alone, folder) = (pairs_ns(&plain, stream)?, tempfile::tempdir()?);
        let path = folder.path().join("trace.csv");
        let recording = DeviceCache::with_config(device, Config::new().record(&path))?;
        let (beside, on) = (pairs_ns(&plain, stream)?, pairs_ns(&recording, stream)?);
        let rows = 2 * recording.stats().allocations;
        ensure!(path.metadata()?.len() > 16 * rows, "the trace lacks rows");
        Ok([alone, beside, on])
    };
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let medians = |case: usize| {
        [0, 1].map(|size| median(rounds.iter().map(|round| round[case][size]).collect()))
    };
    let [alone, beside, on] = [0, 1, 2].map(medians);

    println!("Device: {}", device.name());
    let cases = [("Off", alone), ("Off, on in another cache", beside), ("On", on)];
    let rows = cases.map(|(case, [small, large])| {
        vec![case.into(), format!("{small:.1}"), format!("{large:.1}")]
    });
    let header = ["Recording", "4 to 32 KiB, ns", "2 to 16 MiB, ns"];
    print_table("Hot alloc + free", header.map(Into::into).into(), rows);
    if !args.simulated {
        let added = |case: usize| {
            let in_each_round = |size: usize| {
                median(rounds.iter().map(|round| round[case][size] - round[0][size]).collect())
            };
            Some(in_each_round(0).max(in_each_round(1)))
        };
        print_verdicts([
            ("ns that recording adds to a hot pair", Bound::AtMost(100.0), added(2)),
            ("ns that it adds to one in another cache", Bound::AtMost(2.0), added(1)),
        ])?;
    }
    Ok(())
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
        // The first maps the memory.
        drop(instance.alloc(least_bytes << 3)?);
        round(least_bytes)
    });
    Ok([small?, large?])
}
