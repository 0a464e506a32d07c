//! Memory and time over a trace, on an idle GPU.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gpu_sys::Device;
use vramp_trace::{Op, Reader};

use super::figures::{DriverCalls, Replayed, TraceFigures};
use crate::sampling::median;
use crate::subjects::Subject;

const COLD_STARTS: usize = 5;
pub const LATER_PASSES: usize = 5;
const POOL_STEP: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Alloc,
    Free,
    Trim,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub action: Action,
    pub bytes: usize,
    pub slot: u32,
    pub stream: u16,
}

pub struct Trace {
    pub name: String,
    pub rows: Vec<Row>,
    pub slots: usize,
    pub streams: usize,
    pub peak_requested: usize,
}

impl Trace {
    pub fn new(name: String, rows: Vec<Row>) -> Result<Self> {
        ensure!(!rows.is_empty(), "the trace is empty");
        let (mut live, mut peak_requested) = (0_usize, 0);
        for row in &rows {
            live = match row.action {
                Action::Alloc => live.checked_add(row.bytes).context("too large")?,
                Action::Free => live - row.bytes,
                Action::Trim => live,
            };
            peak_requested = peak_requested.max(live);
        }
        let slots = rows.iter().map(|row| row.slot as usize + 1).fold(0, usize::max);
        let streams = rows.iter().map(|row| usize::from(row.stream) + 1).fold(0, usize::max);
        Ok(Self { name, rows, slots, streams, peak_requested })
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| path.display().to_string())
    }

    fn read(path: &Path) -> Result<Self> {
        let row_of = |op: Result<Op, _>| {
            let (action, slot, bytes, stream) = match op? {
                Op::Alloc { slot, bytes, stream, .. } => (Action::Alloc, slot, bytes, stream),
                Op::Free { slot, bytes, stream, .. } => (Action::Free, slot, bytes, stream),
                _ => bail!("the benchmark takes only alloc and free rows"),
            };
            // The peers disagree on zero bytes, and some answer as they do to out-of-memory.
            let bytes = usize::try_from(bytes)?.max(1);
            Ok(Row { action, bytes, slot: slot.try_into()?, stream: stream.try_into()? })
        };
        let name = path.file_prefix().unwrap_or_default().to_string_lossy().into();
        Self::new(name, Reader::open(path)?.map(row_of).collect::<Result<_>>()?)
    }

    pub fn operations(&self) -> usize {
        self.rows.len()
    }

    pub fn allocations(&self) -> usize {
        self.rows.iter().filter(|row| row.action == Action::Alloc).count()
    }

    /// Times one pass, and frees what is left untimed. `None` means out of memory.
    pub fn pass<S: Subject>(
        &self,
        subject: &S,
        device: &Device,
        after_alloc: impl FnMut(usize, &Row, &S::Block),
    ) -> Result<Option<Duration>> {
        let elapsed = self.play(subject, after_alloc, Ok)?;
        device.synchronize()?;
        Ok(elapsed)
    }

    /// Makes one pass, and calls `look` while what the trace never frees is still live.
    pub fn before_cleanup<T>(
        &self,
        subject: &impl Subject,
        look: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        self.play(subject, |_, _, _| (), |_| look())
    }

    fn play<S: Subject, T>(
        &self,
        subject: &S,
        mut after_alloc: impl FnMut(usize, &Row, &S::Block),
        at_end: impl FnOnce(Duration) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut blocks: Vec<Option<S::Block>> = (0..self.slots).map(|_| None).collect();
        let (mut trimmed, start) = (Ok(()), Instant::now());
        let refused = self.rows.iter().enumerate().position(|(index, row)| {
            let block = &mut blocks[row.slot as usize];
            if row.action == Action::Alloc {
                *block = subject.alloc(row.bytes, row.stream.into());
                block.iter().for_each(|block| after_alloc(index, row, block));
                return block.is_none();
            }
            if row.action == Action::Trim {
                trimmed = subject.trim();
                return trimmed.is_err();
            }
            if let Some(block) = block.take() {
                subject.free(block, row.bytes, row.stream.into());
            }
            false
        });
        let elapsed = start.elapsed();
        let outcome = trimmed.and_then(|()| refused.is_none().then(|| at_end(elapsed)).transpose());
        let played = self.rows[..refused.unwrap_or(self.rows.len())].iter();
        for row in played.rev().filter(|row| row.action == Action::Alloc) {
            if let Some(block) = blocks[row.slot as usize].take() {
                subject.free(block, row.bytes, row.stream.into());
            }
        }
        outcome
    }
}

pub fn measure(
    subject: &mut impl Subject,
    device: &Device,
    traces: &[Trace],
    fixed_size: bool,
) -> Result<Vec<TraceFigures>> {
    let mut figures = Vec::new();
    for (trace, first_pass_ms) in traces.iter().zip(first_passes_ms(subject, device, traces)?) {
        let replayed = match first_pass_ms {
            Some(ms) => replay(subject, device, trace, fixed_size, ms)?,
            None => None,
        };
        let Trace { ref name, streams, peak_requested, .. } = *trace;
        figures.push(TraceFigures { name: name.clone(), streams, peak_requested, replayed });
    }
    Ok(figures)
}

/// Each trace's median cold start, or `None` if one ran out of memory.
fn first_passes_ms(
    subject: &mut impl Subject,
    device: &Device,
    traces: &[Trace],
) -> Result<Vec<Option<f64>>> {
    // The traces take turns, so that a slow spell of the host meets one start of each.
    let mut starts = vec![Vec::new(); traces.len()];
    for _ in 0..COLD_STARTS {
        for (trace, times) in traces.iter().zip(&mut starts) {
            subject.reset(roomy_pool(device))?;
            let time = trace.pass(subject, device, |_, _, _| ())?;
            times.push(time.map(|time| time.as_secs_f64() * 1e3));
        }
    }
    Ok(starts.into_iter().map(|times| Option::from_iter(times).map(median)).collect())
}

fn replay(
    subject: &mut impl Subject,
    device: &Device,
    trace: &Trace,
    fixed_size: bool,
    first_pass_ms: f64,
) -> Result<Option<Replayed>> {
    let free = || device.memory_info().map(|info| info.free);
    let roomy_pool = roomy_pool(device);
    subject.reset(roomy_pool)?;
    let (free_before, mut least_free) = (free()?, free());
    let (mut calls, mut last_call) = (None, 0);
    let watched = trace.pass(subject, device, |row, _, _| {
        least_free = least_free.clone().and_then(|least| Ok(free()?.min(least)));
        let now = subject.driver_calls();
        if std::mem::replace(&mut calls, now) != now {
            last_call = row;
        }
    })?;
    if watched.is_none() {
        return Ok(None);
    }
    let smallest_pool = fixed_size
        .then(|| {
            smallest_pool(subject, device, trace, |it| {
                Ok(trace.pass(it, device, |_, _, _| ())?.is_some())
            })
        })
        .transpose()?;

    subject.reset(roomy_pool)?;
    let (mut later_passes_ns, mut totals) = (vec![], vec![0]);
    for pass in 0..=LATER_PASSES {
        let Some(time) = trace.pass(subject, device, |_, _, _| ())? else { return Ok(None) };
        totals.extend(subject.driver_calls());
        if pass > 0 {
            later_passes_ns.push(time.as_nanos() as f64 / trace.rows.len() as f64);
        }
    }
    Ok(Some(Replayed {
        peak_reserved: smallest_pool.unwrap_or(free_before - least_free?),
        final_reserved: smallest_pool.unwrap_or(free_before.saturating_sub(free()?)),
        first_pass_ms,
        later_passes_ns,
        driver_calls: calls.map(|_| DriverCalls {
            per_pass: totals.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            last_at: last_call as f64 / trace.rows.len() as f64,
        }),
    }))
}

/// The size at which a fixed pool is timed.
pub fn roomy_pool(device: &Device) -> usize {
    device.total_memory() * 7 / 8 / POOL_STEP * POOL_STEP
}

/// The least size at which a fixed pool `completes` the trace, to within 0.2%, by bisection.
pub fn smallest_pool<S: Subject>(
    subject: &mut S,
    device: &Device,
    trace: &Trace,
    completes: impl Fn(&S) -> Result<bool>,
) -> Result<usize> {
    let (mut too_little, mut enough) =
        (trace.peak_requested / POOL_STEP, roomy_pool(device) / POOL_STEP);
    while enough - too_little > 1 + too_little / 500 {
        let middle = too_little.midpoint(enough);
        let is_enough = subject.reset(middle * POOL_STEP).is_ok() && completes(subject)?;
        *(if is_enough { &mut enough } else { &mut too_little }) = middle;
    }
    Ok(enough * POOL_STEP)
}
