//! The pool's invariants.

use std::ops::Range;

use vramp_placement::Heap;

use super::Pool;
use crate::backing::check::{Outcome, require};
use crate::shard::Shard;

impl Pool {
    pub fn check(&self) -> Outcome {
        self.private_pools().iter().try_for_each(|arena| arena.check())?;
        let state = self.state();
        let (mut spans, uses_heaps) = (Vec::new(), self.placer.outside().is_none());
        let used = check_heaps(&state.unowned.0, &mut spans)?;
        require(used == 0, "unowned memory is in use")?;
        state.shards.iter().try_for_each(|shard| check_shard(shard, uses_heaps, &mut spans))?;
        state.store.check(&state.views, spans)
    }
}

fn check_shard(shard: &Shard, uses_heaps: bool, spans: &mut Vec<Range<u64>>) -> Outcome {
    shard.state.with(|state| {
        let used = check_heaps(&state.heaps.0, spans)?;
        let owned = shard.usage.allocated.now() + state.recent.bytes() + state.lingering_bytes();
        require(used == if uses_heaps { owned } else { 0 }, "a block in use has no owner")?;
        let has_users = state.handles + state.buffers > 0;
        require(state.lease.is_some() == has_users, "the lease does not follow its users")?;
        let mut ranges = state.heaps.0.iter().flat_map(|heap| heap.free_ranges(0));
        require(ranges.all(|range| range.stamp <= shard.timeline.now()), "a stamp is in the future")
    })
}

/// Adds the heaps' spans to `spans`, and returns their bytes in use.
fn check_heaps(heaps: &[Heap], spans: &mut Vec<Range<u64>>) -> Outcome<u64> {
    heaps.iter().try_fold(0, |used, heap| {
        heap.check().map_err(|corruption| corruption.to_string())?;
        spans.extend(heap.spans());
        Ok(used + heap.spans().map(|span| span.end - span.start).sum::<u64>() - heap.free_len())
    })
}
