//! The pool's figures, for statistics and for refusals.

use vramp_placement::Heap;

use super::{Miss, Pool};
use crate::graphs::PoolId;
use crate::shard::Shard;
use crate::{OutOfMemory, Stats};

impl Pool {
    pub fn stats(&self) -> Stats {
        let mut state = self.state();
        state.sample_usage();
        state.shards.iter().for_each(|shard| state.note_peaks_of(shard));
        let buffers = |shard: &Shard| shard.state.with(|state| state.buffers);
        let stats = Stats {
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
        };
        let Some(outside) = self.placer.outside() else { return stats };
        let (driver_allocations, driver_calls) = outside.counts();
        // If the driver will not say, what is allocated is the least that it holds.
        let at_least = (stats.allocated_bytes, stats.peak_allocated_bytes);
        let (reserved_bytes, peak_reserved_bytes) = outside.pool.reserved().unwrap_or(at_least);
        Stats { reserved_bytes, peak_reserved_bytes, driver_allocations, driver_calls, ..stats }
    }

    pub fn reset_peaks(&self) {
        let mut state = self.state();
        for shard in &state.shards {
            shard.state.with(|_| shard.usage.reset_peaks());
        }
        state.usage.reset_peaks();
        state.sample_usage();
        state.store.peak_reserved = state.store.reserved();
        if let Some(Err(error)) = self.placer.outside().map(|outside| outside.pool.reset_peak()) {
            tracing::warn!(%error, "the peak of reserved bytes was not reset");
        }
    }

    /// How much more the limits and the device allow.
    pub fn room(&self) -> gpu_sys::Result<u64> {
        self.state().store.room(true)
    }

    pub fn largest_free_block(&self) -> u64 {
        let longest = |heaps: &[Heap]| heaps.iter().map(Heap::longest_free).max();
        let state = self.state();
        let in_shards = state.shards.iter().filter_map(|shard| {
            shard.state.with(|state| {
                shard.flush_recent(state);
                longest(&state.heaps.0)
            })
        });
        in_shards.chain(longest(&state.unowned.0)).max().unwrap_or(0)
    }

    /// Freed bytes that are still held for queued work which the request does not follow.
    pub(super) fn pending_bytes(&self, miss: &Miss<'_>) -> usize {
        let state = self.state();
        // If a poll fails, the report only counts more as pending.
        let _ = state.free_finished_lingering();
        let pending_in = |holder: &Shard| {
            holder.state.with(|state| holder.flush_recent(state));
            if !std::ptr::eq(holder, miss.shard()) {
                let _ = holder.timeline.poll(holder.timeline.now());
            }
            let safe = miss.shard().timeline.followed(&holder.timeline);
            holder.state.with(|state| {
                let ranges = state.heaps.0.iter().flat_map(|heap| heap.free_ranges(0));
                let busy = ranges
                    .filter(|range| range.stamp > safe)
                    .map(|range| range.stamped_end - range.start);
                state.lingering_bytes() + busy.sum::<u64>()
            })
        };
        state.shards.iter().map(|holder| pending_in(holder)).sum::<u64>() as usize
    }

    /// Says where the memory is.
    pub(super) fn describe_shortage(&self, miss: &Miss<'_>) -> OutOfMemory {
        let Stats { allocated_bytes: live, reserved_bytes, .. } = self.stats();
        let pending = self.pending_bytes(miss);
        let cached = reserved_bytes.saturating_sub(live + pending);
        self.shortage(miss.len, [live, cached, pending], reserved_bytes, None)
    }

    /// The report for a pool of the family that holds `reserved` bytes, in these states.
    pub fn shortage(
        &self,
        requested: usize,
        [live, cached, pending]: [usize; 3],
        reserved: usize,
        private_pool: Option<PoolId>,
    ) -> OutOfMemory {
        let watcher = self.config.watcher.as_ref();
        let held = watcher.map_or(0, |it| it.held_for_work(private_pool)).min(live);
        let (live, pending) = (live - held, pending + held);
        let general: usize = self.family.pools().iter().map(|it| it.stats().reserved_bytes).sum();
        let private: u64 = self.family.private_pools().iter().map(|it| it.reserved()).sum();
        let other_pools = (general + private as usize).saturating_sub(reserved);
        let headroom = self.state().store.headroom() as usize;
        let limit =
            self.config.limit.unwrap_or(usize::MAX).min(self.family.budget.limit() as usize);
        OutOfMemory {
            device: self.device.ordinal(),
            requested,
            live,
            cached,
            pending,
            device_free: self.device.memory_info().ok().map(|info| info.free),
            limit: (limit < usize::MAX).then_some(limit),
            headroom,
            other_pools,
            snapshot: None,
        }
    }
}
