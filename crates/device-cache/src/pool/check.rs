//! The pool's invariants.

use std::ops::Range;

use vramp_pages::{Checked, require};
use vramp_placement::Heap;

use super::Pool;
use crate::shard::{Shard, Visitor};

impl Pool {
    pub(crate) fn check(&self) -> Checked {
        self.members().iter().try_for_each(|member| member.check())?;
        let state = self.state();
        let (mut spans, uses_heaps) = (Vec::new(), self.placer.outside().is_none());
        let used = check_heaps(&state.unowned.0, &mut spans)?;
        require(used == 0, "unowned memory is in use")?;
        state.shards.iter().try_for_each(|shard| check_shard(shard, uses_heaps, &mut spans))?;
        state.table.check(spans)
    }
}

fn check_shard(shard: &Shard, uses_heaps: bool, spans: &mut Vec<Range<u64>>) -> Checked {
    shard.state.with(|state| {
        let used = check_heaps(&state.heaps.all().0, spans)?;
        let owned =
            shard.usage.allocated.now() + state.heaps.recent_bytes() + state.pending.bytes();
        require(used == if uses_heaps { owned } else { 0 }, "a block in use has no owner")?;
        let has_users = state.instances + state.buffers > 0;
        require(state.lease.is_some() == has_users, "the lease does not follow its users")?;
        let is_seen_by_trim = state.is_dirty(Visitor::Trim) || !state.may_have_idle_page();
        require(is_seen_by_trim, "a trim would pass by idle memory")?;
        let is_seen_by_shortage = state.is_dirty(Visitor::Shortage) || !state.has_freed_memory();
        require(is_seen_by_shortage, "a shortage would pass by idle memory")?;
        let mut ranges = state.heaps.all().0.iter().flat_map(|heap| heap.free_ranges(0));
        require(ranges.all(|range| range.stamp <= shard.timeline.now()), "a stamp is in the future")
    })
}

/// Adds the heaps' spans to `spans`, and returns their bytes in use.
fn check_heaps(heaps: &[Heap], spans: &mut Vec<Range<u64>>) -> Checked<u64> {
    heaps.iter().try_fold(0, |used, heap| {
        heap.check().map_err(|corruption| corruption.to_string())?;
        spans.extend(heap.spans());
        Ok(used + heap.spans().map(|span| span.end - span.start).sum::<u64>() - heap.free_len())
    })
}
