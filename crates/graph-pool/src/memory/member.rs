//! What the cache may ask of a graph pool: figures, a trim, a snapshot and sleep.

use std::any::Any;
use std::sync::Arc;

use device_cache::graphs::PoolStats;
use device_cache::graphs::internal::{BlockRequest, GroupMember, Membership, Streams};
use device_cache::snapshot::{self, Block, Free, Site};
use gpu_sys::sync::{Deadline, SyncPoint};
use rangemap::RangeSet;
use vramp_pages::{Checked, PageTable, require};
use vramp_placement::policy::Backing;
use vramp_placement::{ByClass, Holes, IdleRanges, Location};

use super::{Arena, Launcher};
use crate::clocks::CaptureClocks;

impl GroupMember for Arena {
    fn membership(&self) -> &Membership {
        &self.membership
    }

    fn stats(&self) -> PoolStats {
        let (state, mut stats) = (self.state(), PoolStats::default());
        stats.id = self.membership.id;
        stats.users = state.users.len();
        stats.driver_allocations = state.table.map().count();
        stats.driver_calls = state.table.driver_calls();
        stats.reserved_bytes = state.table.held_bytes() as usize;
        stats.sleeping_bytes = state.table.sleeping_bytes() as usize;
        stats.spilled_bytes = state.table.map().spilled() as usize;
        stats.peak_reserved_bytes = state.table.map().peak_reserved as usize;
        stats.allocated_bytes = state.allocated as usize;
        stats.peak_allocated_bytes = state.peak_allocated as usize;
        stats.live_buffers = state.live.len();
        stats
    }

    fn usable_bytes(&self, request: &BlockRequest<'_>) -> u64 {
        let (state, no_clocks) = (self.state(), CaptureClocks::default());
        let clocks = state.open.as_ref().map_or(&no_clocks, |open| &open.clocks);
        let usable = state.space.holes().flat_map(|hole| clocks.usable(request.stream.id(), hole));
        usable.map(|range| range.end - range.start).sum()
    }

    fn can_release(&self) -> bool {
        self.state().has_anything_to_release()
    }

    fn bytes_of_idle_pages(&self) -> u64 {
        let state = self.state();
        state.space.holes().map(|hole| state.table.map().bytes_within(hole, Location::Device)).sum()
    }

    fn count_unreleasable(&self, holes: &mut ByClass<Holes>) {
        let (state, mut idle) = (self.state(), IdleRanges::default());
        if self.check_awake(&state).is_ok() {
            holes.count(state.space.heaps());
            idle.add(state.space.heaps());
            idle.subtract_pages(state.table.map(), holes);
        }
    }

    fn trim(&self, deadline: Deadline) -> gpu_sys::Result<()> {
        self.wait_and_release(deadline)
    }

    fn snapshot(&self, streams: &mut Streams) -> Option<snapshot::Pool> {
        let state = self.state();
        if state.users.len() + state.table.map().count() == 0 {
            return None;
        }
        let mut pool = self.membership.empty_snapshot(&state.table);
        pool.free.extend(state.space.holes().map(|hole| Free::new(hole, None)));
        for live in state.live.values() {
            let mut pieces = live.place.pieces.clone();
            pieces.sort_unstable_by_key(|piece| piece.start);
            let mut block = Block::new(live.place.ptr, streams.index_of(&live.stream), pieces);
            let untagged =
                || Site::new(live.location.file(), live.location.line(), live.location.column());
            block.site = Some(live.site.as_deref().map_or_else(untagged, Into::into));
            block.requested_bytes = Some(live.len as u64);
            pool.requested_bytes += live.len as u64;
            pool.blocks.push(block);
        }
        Some(pool)
    }

    fn with_table(&self, body: &mut dyn FnMut(&mut PageTable)) {
        body(&mut self.state().table);
    }

    fn freed_work(&self) -> Vec<SyncPoint> {
        self.state().freed_work.clone()
    }

    fn keep_alives(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        self.state().live.values().filter_map(|it| Some(it.keep_alive.upgrade()? as _)).collect()
    }

    fn bar_launches(&self, is_barred: bool) {
        self.sequencer.bar_launches(&self.is_barring_launches, is_barred);
    }

    fn has_unseen_graph(&self) -> bool {
        self.state().users.values().any(|user| user.launcher == Some(Launcher::OtherCode))
    }

    fn check(&self) -> Checked {
        let state = self.state();
        let live = state.live.values().flat_map(|block| block.place.pieces.iter().cloned());
        state.table.check(live.chain(state.space.holes()).collect())?;
        let held: RangeSet<_> = state.table.map().within(0..u64::MAX).collect();
        let mut reserved = state.users.values().flat_map(|user| user.ranges.iter());
        let is_held = |range| held.gaps(range).next().is_none();
        require(reserved.all(is_held), "memory that a graph uses was released")?;
        let bytes: u64 = state.live.values().map(|block| block.place.size()).sum();
        require(bytes == state.allocated, "live bytes are miscounted")
    }
}
