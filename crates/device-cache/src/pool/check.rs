//! The pool's invariants.

use std::ops::Range;

use vramp_placement::Heap;

use super::Pool;
use crate::shard::Shard;

type Outcome<T = ()> = Result<T, String>;

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl Pool {
    pub fn check(&self) -> Outcome {
        let state = self.state();
        let store = &state.store;
        let (mut spans, uses_heaps) = (Vec::new(), self.placer.outside().is_none());
        let used = check_heaps(&state.unowned.0, &mut spans)?;
        require(used == 0, "unowned memory is in use")?;
        state.shards.iter().try_for_each(|shard| check_shard(shard, uses_heaps, &mut spans))?;

        let homes: Vec<_> = store.homes_within(0..u64::MAX).collect();
        let (stranded, stranded_bytes) = store.stranded();
        let bytes: u64 = homes.iter().map(|home| home.end - home.start).sum();
        require(store.outstanding() == homes.len() + stranded, "allocations are miscounted")?;
        require(store.reserved() == bytes + stranded_bytes, "reserved bytes are miscounted")?;
        require(store.reserved() <= store.capacity(), "the limit is exceeded")?;
        let is_held = |start| homes.binary_search_by_key(&start, |home| home.start).is_ok();
        require(state.views.mapped_homes().all(is_held), "a view shows a released page")?;
        require(joined(spans)? == joined(homes)?, "heaps do not hold exactly the pool's memory")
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

/// The same addresses as maximal ranges.
fn joined(mut ranges: Vec<Range<u64>>) -> Outcome<Vec<Range<u64>>> {
    ranges.sort_by_key(|range| range.start);
    require(ranges.is_sorted_by(|low, high| low.end <= high.start), "memory has two owners")?;
    ranges.dedup_by(|high, low| {
        let adjacent = low.end == high.start;
        if adjacent {
            low.end = high.end;
        }
        adjacent
    });
    Ok(ranges)
}
