//! A first pass through a file, which finds its faults before anything is replayed.

use vramp_snapshot::shortage::Shortage;
use vramp_trace::{Format, Note, Op, Original};

use crate::failure::Failure;
use crate::gpu::{Gpu, USUAL_CAPACITY};
use crate::input::Pass;
use crate::settings::Settings;

const MOST_KEPT_REFUSALS: usize = 50;
const LEAST_KEPT_REFUSALS: usize = 5;
/// A report visits every live block at each refusal that is kept. Files with very many blocks keep
/// fewer refusals, to stay near this many visits.
const BLOCK_VISITS: usize = 1_000_000;

pub struct Survey {
    pub format: Format,
    pub calls: u64,
    pub peak_requested: u64,
    /// How many calls are done at the peak. Of equal peaks it is the last, when caches are warm.
    pub peak_call: u64,
    pub most_blocks: usize,
    /// Open at once, beside the general one.
    pub most_pools: usize,
    pub stream_ids: Vec<u64>,
    /// The most that each stream had requested.
    pub stream_peaks: Vec<u64>,
    pub refusals: Refusals,
    pub has_graph_pools: bool,
    /// Whether blocks were live before a history began.
    pub starts_late: bool,
    pub original: Option<Original>,
    pub notes: Vec<String>,
    pub device_memory: Option<u64>,
}

/// The requests that the recorded program was refused.
#[derive(Default)]
pub struct Refusals {
    pub count: u64,
    /// The first few and the latest, in order. The last is always among them.
    pub kept: Vec<Refusal>,
}

#[derive(Clone, Copy)]
pub struct Refusal {
    /// Among all of the file's, from 1.
    pub number: u64,
    pub call: u64,
    pub stream: usize,
    pub bytes: u64,
    pub live: u64,
    /// Only a trace that vramp recorded has this.
    pub shortage: Option<Shortage>,
}

impl Refusals {
    /// Drops those in the middle, so that a fifth of the `most` that stay are the file's first.
    fn thin_to(&mut self, most: usize) {
        let (first, excess) = (most / 5, self.kept.len().saturating_sub(most));
        if excess > 0 {
            self.kept.drain(first..first + excess);
        }
    }
}

impl Survey {
    pub fn take(mut pass: Pass) -> Result<Self, Failure> {
        let (mut calls, mut most_blocks, mut most_pools) = (0, 0, 0);
        let (mut requested, mut peak_requested, mut peak_call) = (0, 0, 0);
        let (mut refusals, mut has_graph_pools) = (Refusals::default(), false);
        let mut streams: Vec<(u64, u64)> = Vec::new();
        while let Some(op) = pass.next()? {
            calls += 1;
            streams.resize(pass.reader.stream_ids().len(), (0, 0));
            let asleep = pass.reader.sleeping_bytes();
            match op {
                Op::Alloc { slot, bytes, stream, .. } => {
                    let (now, peak) = streams[stream];
                    streams[stream] = (now + bytes, peak.max(now + bytes));
                    most_blocks = most_blocks.max(slot + 1);
                    requested += bytes;
                }
                Op::Free { bytes, stream, .. } => {
                    streams[stream].0 -= bytes;
                    requested -= bytes;
                }
                Op::Refused { bytes, stream, .. } => {
                    refusals.count += 1;
                    let (number, call, live) = (refusals.count, calls, requested - asleep);
                    let shortage = pass.reader.shortage();
                    refusals.kept.push(Refusal { number, call, stream, bytes, live, shortage });
                    refusals.thin_to(MOST_KEPT_REFUSALS);
                }
                Op::OpenPool { pool, .. } => most_pools = most_pools.max(pool),
                Op::OpenGraphPool { pool, .. } => {
                    (most_pools, has_graph_pools) = (most_pools.max(pool), true);
                }
                _ => {}
            }
            if matches!(op, Op::Alloc { .. } | Op::Wake { .. })
                && requested - asleep >= peak_requested
            {
                (peak_requested, peak_call) = (requested - asleep, calls);
            }
        }
        refusals.thin_to((BLOCK_VISITS / most_blocks.max(1)).max(LEAST_KEPT_REFUSALS));
        let reader = &pass.reader;
        Ok(Self {
            format: reader.format(),
            calls,
            peak_requested,
            peak_call,
            most_blocks,
            most_pools,
            stream_ids: reader.stream_ids().into(),
            stream_peaks: streams.into_iter().map(|(_, peak)| peak).collect(),
            refusals,
            has_graph_pools,
            starts_late: reader.notes().iter().any(|it| matches!(it, Note::LateStart { .. })),
            original: reader.original(),
            notes: reader.notes().iter().map(ToString::to_string).collect(),
            device_memory: reader.device_memory(),
        })
    }

    /// Where the file does not name its GPU, a simulated one has room for a wasteful strategy too.
    pub fn open_gpu(&self, settings: &Settings) -> Result<Gpu, Failure> {
        let roomy = self.peak_requested.saturating_mul(2).max(USUAL_CAPACITY as u64);
        settings.open_gpu(self.device_memory.or(Some(roomy)))
    }
}
