//! Memory over time, in a bounded number of points that lose no peak.

use vramp_trace::Region;

use super::lanes::StreamLanes;
use crate::survey::Survey;

const MAX_POINTS: u64 = 8192;
/// A look at who holds what visits every block, stream and pool. This many visits are spent on each
/// allocator.
const VISITS: usize = 500_000;
/// A stream or a pool has heaps of its own, and takes as long to visit as this many blocks.
const VISITS_PER_OWNER: usize = 16;

/// Point `n` stands for the calls after `n * step`, up to and including the next such.
#[derive(serde::Serialize)]
pub struct Timeline {
    step: u64,
    most_requested: Vec<u64>,
    least_requested: Vec<u64>,
    by_lane: Vec<Vec<u64>>,
    /// The requested bytes that sleep, which the others leave out.
    asleep: Vec<u64>,
}

/// The reserved memory that each lane holds at one point.
#[derive(serde::Serialize)]
pub struct Held {
    point: u64,
    by_lane: Vec<u64>,
}

/// How calls are gathered into points.
#[derive(Clone, Copy)]
pub struct Scale {
    step: u64,
    calls_per_look: u64,
    peak_call: u64,
    calls: u64,
}

impl Timeline {
    pub fn new(scale: Scale, lanes: usize) -> Self {
        let (most_requested, least_requested, asleep) = Default::default();
        let by_lane = vec![Vec::new(); lanes];
        Self { step: scale.step, most_requested, least_requested, by_lane, asleep }
    }

    /// Notes what each lane has requested and has awake after a call, and how much sleeps.
    pub fn note(&mut self, scale: Scale, calls_done: u64, by_lane: &[u64], asleep: u64) {
        scale.note(&mut self.asleep, calls_done, asleep, u64::max);
        let requested = by_lane.iter().sum();
        scale.note(&mut self.most_requested, calls_done, requested, u64::max);
        scale.note(&mut self.least_requested, calls_done, requested, u64::min);
        for (series, &requested) in self.by_lane.iter_mut().zip(by_lane) {
            scale.note(series, calls_done, requested, u64::max);
        }
    }
}

impl Scale {
    pub fn new(survey: &Survey) -> Self {
        let Survey { calls, peak_call, most_blocks, most_pools, .. } = *survey;
        let owners = survey.stream_ids.len() + most_pools;
        let looks = (VISITS / (most_blocks + VISITS_PER_OWNER * owners + 1)).clamp(4, 512) as u64;
        let (step, calls_per_look) =
            (calls.div_ceil(MAX_POINTS).max(1), calls.div_ceil(looks).max(1));
        Self { step, calls_per_look, peak_call, calls }
    }

    fn point(self, calls_done: u64) -> u64 {
        (calls_done - 1) / self.step
    }

    /// Notes the value after a call. `keep` chooses between two of one point.
    pub fn note(
        self,
        series: &mut Vec<u64>,
        calls_done: u64,
        value: u64,
        keep: fn(u64, u64) -> u64,
    ) {
        match series.get_mut(self.point(calls_done) as usize) {
            Some(kept) => *kept = keep(*kept, value),
            None => series.push(value),
        }
    }

    /// Whether to look at who holds what. The peak is always such a time.
    pub fn looks_after(self, calls_done: u64) -> bool {
        (calls_done - 1).is_multiple_of(self.calls_per_look)
            || [self.peak_call, self.calls].contains(&calls_done)
    }

    pub fn held(self, calls_done: u64, regions: &[Region], streams: &StreamLanes) -> Held {
        let mut by_lane = vec![0; streams.count];
        for span in regions.iter().flat_map(|region| &region.spans) {
            by_lane[streams.lane(span.stream)] += span.size;
        }
        Held { point: self.point(calls_done), by_lane }
    }
}
