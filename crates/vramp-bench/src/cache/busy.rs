//! Memory over a trace of several streams, with the GPU kept busy behind the host.
//!
//! Every block is written on its stream when it is allocated, and the host never waits.

use anyhow::Result;
use gpu_sys::Stream;

use super::figures::Busy;
use super::replay::{Trace, roomy_pool, smallest_pool};
use crate::sampling::median;
use crate::subjects::Subject;

const RUNS: usize = 5;

pub fn measure<S: Subject>(
    subject: &mut S,
    streams: &[Stream],
    trace: &Trace,
    fixed_size: bool,
) -> Result<Option<Busy>> {
    let device = streams[0].device();
    let free = || device.memory_info().map(|info| info.free as f64);
    // Returns the share of changes of stream at which the last one was still at work.
    let pass = |subject: &S| -> Result<Option<f64>> {
        let (mut outcome, mut last_stream, mut changes, mut overlaps) = (Ok(()), 0, 0.0, 0.0);
        let completed = trace.pass(subject, device, |_, row, block| {
            let stream = usize::from(row.stream);
            if stream != last_stream {
                changes += 1.0;
                overlaps += f64::from(u8::from(streams[last_stream].is_idle() == Ok(false)));
                last_stream = stream;
            }
            // SAFETY: the block was just allocated on this stream, and is freed on it.
            let written = unsafe { streams[stream].fill(S::ptr(block), row.bytes, 1) };
            outcome = outcome.clone().and(written);
        })?;
        outcome?;
        Ok(completed.map(|_| overlaps / f64::max(changes, 1.0)))
    };
    let (mut ratios, mut overlaps) = (Vec::new(), Vec::new());
    for _ in 0..if fixed_size { 1 } else { RUNS } {
        subject.reset(roomy_pool(device))?;
        let before = free()?;
        let Some(overlap) = pass(subject)? else { return Ok(None) };
        // No allocator here gives memory back unasked, so the end is the peak.
        let reserved = match fixed_size {
            true => smallest_pool(subject, device, trace, |subject| Ok(pass(subject)?.is_some()))?
                as f64,
            false => before - free()?,
        };
        ratios.push(reserved / trace.peak_requested as f64);
        overlaps.push(overlap);
    }
    Ok(Some(Busy {
        trace: trace.name.clone(),
        ratio: median(ratios.clone()),
        ratios,
        behind: median(overlaps),
    }))
}
