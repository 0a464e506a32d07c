//! The pool's figures, for statistics and for refusals.

use std::sync::atomic::Ordering::Relaxed;

use vramp_placement::policy::Backing;
use vramp_placement::{ByClass, Heap, Holes, IdleRanges, Location};

use super::exchange::free_finished_pending;
use super::miss::Miss;
use super::{Pool, State};
use crate::error::OutOfMemory;
use crate::shard::Shard;
use crate::stats::{PoolId, Stats};

/// Where one pool's bytes are, for a request that it cannot place. The rest are cached.
pub(super) struct PoolUsage {
    pub reserved: usize,
    pub live: usize,
    /// Freed, but still held for queued work that the request does not follow.
    pub pending: usize,
    /// In pages that hold no live block.
    pub in_idle_pages: usize,
}

impl Pool {
    pub(crate) fn stats(&self) -> Stats {
        let mut state = self.state();
        state.sample_usage();
        state.shards.iter().for_each(|shard| state.note_peaks_of(shard));
        let buffers = |shard: &Shard| shard.state.with(|state| state.buffers);
        let stats = Stats {
            requested_bytes: state.requested() as usize,
            peak_requested_bytes: state.usage.requested.peak() as usize,
            allocated_bytes: state.allocated() as usize,
            peak_allocated_bytes: state.usage.allocated.peak() as usize,
            reserved_bytes: state.table.held_bytes() as usize,
            sleeping_bytes: state.table.sleeping_bytes() as usize,
            spilled_bytes: state.pages().spilled() as usize,
            peak_spilled_bytes: state.pages().peak_spilled as usize,
            peak_reserved_bytes: state.pages().peak_reserved as usize,
            live_buffers: state.shards.iter().map(|shard| buffers(shard)).sum(),
            allocations: state.placed(),
            driver_allocations: state.pages().count(),
            driver_calls: state.table.driver_calls(),
            pages_moved: state.pages().aliases.pages_moved,
            out_of_memory: state.refusals,
        };
        let Some(outside) = self.placer.outside() else { return stats };
        let (driver_allocations, driver_calls) = outside.counts();
        // If the driver will not say, what is allocated is the least that it holds.
        let at_least = (stats.allocated_bytes, stats.peak_allocated_bytes);
        let (reserved_bytes, peak_reserved_bytes) = outside.pool.reserved().unwrap_or(at_least);
        Stats { reserved_bytes, peak_reserved_bytes, driver_allocations, driver_calls, ..stats }
    }

    pub(crate) fn reset_peaks(&self) {
        let mut state = self.state();
        for shard in state.shards.iter() {
            shard.state.with(|_| shard.usage.reset_peaks());
        }
        state.usage.reset_peaks();
        state.sample_usage();
        state.table.map_mut().peak_reserved = state.table.held_bytes();
        state.table.map_mut().peak_spilled = state.pages().spilled();
        if let Some(spill) = self.group.spill.as_ref().filter(|_| self.name.is_none()) {
            spill.budget.reset_peak();
        }
        if let Some(Err(error)) = self.placer.outside().map(|outside| outside.pool.reset_peak()) {
            tracing::warn!(%error, "the peak of reserved bytes was not reset");
        }
    }

    /// What all pools of its group have reserved.
    pub(crate) fn reserved_by_group(&self) -> u64 {
        if !self.group.has_driver_pool.load(Relaxed) {
            return self.group.budget.spent();
        }
        // The budget counts only the live bytes of the driver's pool.
        let general = self.group.pools().into_iter().map(|it| it.stats().reserved_bytes);
        let of_graphs = self.group.members().into_iter().map(|it| it.stats().reserved_bytes);
        general.chain(of_graphs).sum::<usize>() as u64
    }

    /// The idle ranges of all pools of its group that share a page with a live or pending block, so
    /// that no trim returns them.
    pub fn unreleasable_in_group(&self) -> ByClass<Holes> {
        let mut holes = ByClass::<Holes>::default();
        for pool in self.group.pools().iter().filter(|pool| !pool.is_asleep()) {
            let (state, mut idle) = (pool.state(), IdleRanges::default());
            state.for_each_heaps(|heaps| {
                holes.count(heaps);
                idle.add(heaps);
            });
            idle.subtract_pages(state.pages(), &mut holes);
        }
        self.group.members().iter().for_each(|member| member.count_unreleasable(&mut holes));
        holes
    }

    /// The most that it could ever hold.
    #[cfg(feature = "async")]
    pub(crate) fn capacity(&self) -> u64 {
        let table = &self.state().table;
        table.capacity().min((self.device.total_memory() as u64).saturating_sub(table.headroom()))
    }

    /// How much more the limits and the device allow.
    pub fn room(&self) -> gpu_sys::Result<u64> {
        self.state().table.room()
    }

    pub(crate) fn largest_free_block(&self) -> u64 {
        let longest =
            |heaps: &ByClass<Heap>| heaps.on_device().iter().map(Heap::longest_free).max();
        let state = self.state();
        let in_shards = state
            .shards
            .iter()
            .filter_map(|shard| shard.with_flushed(|state| longest(state.heaps.all())));
        in_shards.chain(longest(&state.unowned)).max().filter(|_| !self.is_asleep()).unwrap_or(0)
    }

    /// Freed bytes that not even their own stream can reuse yet. If a poll fails, more count.
    pub(crate) fn bytes_held_for_other_streams(&self) -> usize {
        let state = self.state();
        let _ = free_finished_pending(&state.shards);
        state.shards.iter().map(|it| it.state.with(|state| state.pending.bytes() as usize)).sum()
    }

    /// Freed bytes that are still held for queued work which the request does not follow.
    pub(super) fn pending_bytes(&self, miss: &Miss<'_>) -> usize {
        let state = self.state();
        let holders = state.shards.with_freed_memory();
        // If a poll fails, the report only counts more as pending.
        let _ = free_finished_pending(&holders);
        let pending_in = |holder: &Shard| {
            holder.with_flushed(|_| ());
            if !std::ptr::eq(holder, &***miss.shard) {
                let _ = holder.timeline.poll(holder.timeline.now());
            }
            let safe = miss.shard.timeline.followed(&holder.timeline);
            holder.state.with(|state| {
                let heaps =
                    state.heaps.all().on_device().iter().filter(|_| safe < holder.timeline.now());
                let ranges = heaps.flat_map(|heap| heap.free_ranges(0));
                let busy = ranges
                    .filter(|range| range.stamp > safe)
                    .map(|range| range.stamped_end - range.start);
                state.pending.bytes() + busy.sum::<u64>()
            })
        };
        holders.iter().map(|holder| pending_in(holder)).sum::<u64>() as usize
    }

    pub(super) fn usage_for(&self, miss: &Miss<'_>) -> PoolUsage {
        let mut usage = {
            let mut state = self.state();
            // A shortage is a likely time for a peak.
            state.sample_usage();
            state.pool_usage()
        };
        if self.placer.outside().is_some() {
            usage.reserved = self.stats().reserved_bytes;
            usage.in_idle_pages = usage.reserved;
        }
        PoolUsage { pending: self.pending_bytes(miss), ..usage }
    }

    /// The report for this pool, or for one of its graph pools.
    pub(super) fn describe_shortage(
        &self,
        requested: usize,
        PoolUsage { reserved, live, pending, in_idle_pages }: PoolUsage,
        graph_pool: Option<PoolId>,
    ) -> OutOfMemory {
        let deferred = self.group.deferred_frees.inspect(|list| {
            list.iter()
                .filter(|it| it.value.graph_pool() == graph_pool)
                .map(|it| it.bytes)
                .sum::<u64>()
        });
        let (cached, deferred) =
            (reserved.saturating_sub(live + pending), live.min(deferred as usize));
        let (live, pending) = (live - deferred, pending + deferred);
        let other_pools = (self.reserved_by_group() as usize).saturating_sub(reserved);
        let headroom = self.state().table.headroom() as usize;
        let limit = self.config.limit.unwrap_or(usize::MAX).min(self.group.budget.limit() as usize);
        OutOfMemory {
            device: self.device.ordinal(),
            requested,
            live,
            cached,
            unjoinable: cached.saturating_sub(in_idle_pages),
            pending,
            device_free: self.device.memory_info().ok().map(|info| info.free),
            limit: (limit < usize::MAX).then_some(limit),
            headroom,
            other_pools,
            spilled: self.group.spill.as_ref().map_or(0, |it| it.budget.spent() as usize),
            not_spilled: None,
            snapshot: None,
        }
    }
}

impl State {
    /// Its figures, with nothing counted as pending.
    pub(super) fn pool_usage(&self) -> PoolUsage {
        PoolUsage {
            reserved: self.table.held_bytes() as usize,
            live: self.allocated_on_device() as usize,
            pending: 0,
            in_idle_pages: self.bytes_of_idle_pages(Location::Device) as usize,
        }
    }
}
