//! The pool's figures, for statistics and for refusals.

use super::{Pool, State};
use crate::shard::Shard;
use crate::{Error, OutOfMemory, Stats};

impl Pool {
    pub fn stats(&self) -> Stats {
        let mut state = self.state();
        state.sample_usage();
        state.shards.iter().for_each(|shard| state.note_peaks_of(shard));
        let buffers = |shard: &Shard| shard.state.with(|state| state.buffers);
        Stats {
            requested_bytes: state.requested() as usize,
            peak_requested_bytes: state.usage.requested.peak() as usize,
            allocated_bytes: state.allocated() as usize,
            peak_allocated_bytes: state.usage.allocated.peak() as usize,
            reserved_bytes: state.store.reserved() as usize,
            peak_reserved_bytes: state.store.peak_reserved as usize,
            live_buffers: state.shards.iter().map(|shard| buffers(shard)).sum(),
            allocations: state.placed(),
            driver_allocations: state.store.outstanding(),
            driver_calls: state.store.driver_calls() + state.views.driver_calls(),
            pages_moved: state.views.pages_moved,
            out_of_memory: state.refusals,
        }
    }

    pub fn reset_peaks(&self) {
        let mut state = self.state();
        for shard in &state.shards {
            shard.state.with(|_| shard.usage.reset_peaks());
        }
        state.usage.reset_peaks();
        state.sample_usage();
        state.store.peak_reserved = state.store.reserved();
    }

    /// Counts a refusal of `requested` bytes on `shard`, and says where the memory is.
    pub(super) fn refuse(&self, state: &mut State, shard: &Shard, requested: usize) -> Error {
        state.refusals += 1;
        let lingering = |holder: &Shard| holder.state.with(|state| state.lingering_bytes());
        let unfinished = |other: &Shard| {
            other.state.with(|state| other.flush_recent(state));
            // If this fails the report only counts more as pending.
            let _ = other.timeline.poll(other.timeline.now());
            other.state.with(|state| {
                let ranges = state.heaps.0.iter().flat_map(|heap| heap.free_ranges(0));
                let busy = ranges.filter(|range| range.stamp > other.timeline.finished());
                busy.map(|range| range.len).sum::<u64>()
            })
        };
        let _ = state.free_finished_lingering();
        let pending = lingering(shard)
            + state.others(shard).map(|other| lingering(other) + unfinished(other)).sum::<u64>();
        let live = state.allocated();
        let report = OutOfMemory {
            device: self.device.ordinal(),
            requested,
            live: live as usize,
            cached: state.store.reserved().saturating_sub(live + pending) as usize,
            pending: pending as usize,
            device_free: self.device.memory_info().ok().map(|info| info.free),
            limit: self.config.limit,
        };
        tracing::debug!(%report);
        Error::OutOfMemory(Box::new(report))
    }
}

impl State {
    pub(super) fn allocated(&self) -> u64 {
        self.shards.iter().map(|shard| shard.usage.allocated.now()).sum()
    }

    /// How many buffers the pool has ever placed.
    pub(super) fn placed(&self) -> u64 {
        self.placed_by_retired + self.shards.iter().map(|shard| shard.placed()).sum::<u64>()
    }

    fn requested(&self) -> u64 {
        self.shards.iter().map(|shard| shard.usage.requested.now()).sum()
    }

    /// Raises the peaks to the present sums over all shards.
    pub(super) fn sample_usage(&mut self) {
        let allocated = self.allocated();
        self.demand = self.demand.max(allocated);
        // Other threads may change the shards while they are summed, so exact peaks ignore this.
        if !self.exact_peaks {
            self.usage.allocated.raise_peak(allocated);
            self.usage.requested.raise_peak(self.requested());
        }
    }

    pub(super) fn note_peaks_of(&self, shard: &Shard) {
        self.usage.requested.raise_peak(shard.usage.requested.peak());
        self.usage.allocated.raise_peak(shard.usage.allocated.peak());
    }
}
