//! One stream's part of a snapshot.
//!
//! A hit keeps no record of its block. So whatever a heap has in use is a plain live block, unless
//! it is recent, pending or described.

use std::ops::Range;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use vramp_placement::{BlockId, ByClass, Class, Heap};
use vramp_snapshot::{Block, Free, Pending, Pool};

use super::Streams;
use crate::shard::{Described, Shard, ShardState};

type InUse = ByClass<FxHashMap<BlockId, Range<u64>>>;

/// The caller holds the pool's lock, so no memory is on its way between heaps.
pub(super) fn add_to_snapshot(shard: &Shard, pool: &mut Pool, streams: &mut Streams) {
    let stream = streams.behind(&shard.timeline).unwrap_or_else(|| streams.add_shard(shard));
    shard.state.with(|state| {
        let mut in_use = ByClass(state.heaps.all().0.each_ref().map(|it| it.blocks().collect()));
        let recent: Vec<_> = state.heaps.recent_blocks().collect();
        let mut idle = RangeSet::from_iter(take_pieces(&mut in_use, Class::Small, &recent));
        for pending in state.pending.iter() {
            let pieces = take_pieces(&mut in_use, pending.value.class, &pending.value.blocks);
            let unfinished: Vec<_> =
                pending.until.iter().filter(|it| !it.precedes(&shard.timeline)).collect();
            if unfinished.is_empty() {
                idle.extend(pieces);
                continue;
            }
            let awaited = unfinished.iter().filter_map(|it| streams.behind(&it.timeline));
            pool.pending.push(Pending::new(stream, pieces, awaited.collect()));
        }
        pool.blocks.extend(state.described.values().map(|it| block_of(it, stream, &mut in_use)));
        let plain = in_use.0.into_iter().flat_map(FxHashMap::into_values);
        pool.blocks.extend(plain.map(|range| Block::new(range.start, stream, vec![range])));
        pool.free.extend(merged_with_free(state, idle).map(|it| Free::new(it, Some(stream))));
        pool.requested_bytes += shard.usage.requested.now();
    });
}

fn block_of(described: &Described, stream: usize, in_use: &mut InUse) -> Block {
    let mut pieces = take_pieces(in_use, described.class, &described.blocks);
    pieces.extend(take_pieces(in_use, Class::Spilled, &described.spilled));
    pieces.sort_unstable_by_key(|piece| piece.start);
    if described.blocks.is_empty() && described.spilled.is_empty() {
        pieces.push(described.ptr..described.ptr + described.capacity);
    }
    let mut block = Block::new(described.ptr, stream, pieces);
    block.requested_bytes = Some(described.len as u64);
    block.site = described.site.as_deref().map(Into::into);
    block
}

fn take_pieces(in_use: &mut InUse, class: Class, blocks: &[BlockId]) -> Vec<Range<u64>> {
    blocks.iter().filter_map(|id| in_use[class].remove(id)).collect()
}

/// The heaps' free ranges and `idle`, merged within each span, since no range may span two segments.
fn merged_with_free(
    state: &ShardState,
    mut idle: RangeSet<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let heaps = &state.heaps.all().0;
    idle.extend(heaps.iter().flat_map(|heap| heap.free_ranges(0)).map(|it| it.start..it.end()));
    heaps.iter().flat_map(Heap::spans).flat_map(move |span| {
        let clip = |range: &Range<u64>| range.start.max(span.start)..range.end.min(span.end);
        idle.overlapping(&span).map(clip).collect::<Vec<_>>()
    })
}
