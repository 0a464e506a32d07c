//! A first pass through a file, which finds its faults before anything is replayed.

use vramp_trace::{Format, Op, Original};

use crate::failure::Failure;
use crate::gpu::{Gpu, USUAL_CAPACITY};
use crate::input::Pass;
use crate::settings::Settings;

pub struct Survey {
    pub format: Format,
    pub calls: u64,
    pub peak_requested: u64,
    /// How many calls are done at the peak. Of equal peaks it is the last, when caches are warm.
    pub peak_call: u64,
    pub most_blocks: usize,
    pub stream_ids: Vec<u64>,
    /// The most that each stream had requested.
    pub stream_peaks: Vec<u64>,
    /// Those that the recorded program met.
    pub refusals: u64,
    pub last_refusal: Option<Refusal>,
    pub has_graph_pools: bool,
    pub original: Option<Original>,
    pub notes: Vec<String>,
    device_memory: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Refusal {
    pub call: u64,
    pub stream: usize,
    pub bytes: u64,
    pub live: u64,
}

impl Survey {
    pub fn take(mut pass: Pass) -> Result<Self, Failure> {
        let (mut calls, mut refusals, mut most_blocks) = (0, 0, 0);
        let (mut requested, mut peak_requested, mut peak_call) = (0, 0, 0);
        let (mut last_refusal, mut has_graph_pools) = (None, false);
        let mut streams: Vec<(u64, u64)> = Vec::new();
        while let Some(op) = pass.next()? {
            calls += 1;
            streams.resize(pass.reader.stream_ids().len(), (0, 0));
            match op {
                Op::Alloc { slot, bytes, stream, .. } => {
                    let (now, peak) = streams[stream];
                    streams[stream] = (now + bytes, peak.max(now + bytes));
                    most_blocks = most_blocks.max(slot + 1);
                    requested += bytes;
                    if requested >= peak_requested {
                        (peak_requested, peak_call) = (requested, calls);
                    }
                }
                Op::Free { bytes, stream, .. } => {
                    streams[stream].0 -= bytes;
                    requested -= bytes;
                }
                Op::Refused { bytes, stream, .. } => {
                    refusals += 1;
                    last_refusal = Some(Refusal { call: calls, stream, bytes, live: requested });
                }
                Op::OpenGraphPool { .. } => has_graph_pools = true,
                _ => {}
            }
        }
        let reader = &pass.reader;
        Ok(Self {
            format: reader.format(),
            calls,
            peak_requested,
            peak_call,
            most_blocks,
            stream_ids: reader.stream_ids().into(),
            stream_peaks: streams.into_iter().map(|(_, peak)| peak).collect(),
            refusals,
            last_refusal,
            has_graph_pools,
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
