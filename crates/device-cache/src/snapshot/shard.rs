//! One stream's part of a snapshot.
//!
//! A hit keeps no record of its block. So whatever a heap has in use is a plain live block, unless
//! it is recent, lingering or described.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::DevicePtr;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use vramp_placement::{BlockId, Heap};

use super::{Block, Free, Pending, Pool, Streams};
use crate::holding::Holding;
use crate::request::{ByClass, Class};
use crate::shard::{Shard, ShardState};
use crate::tracking::CallSite;

/// What the heaps do not know of a live buffer that is tracked, or is no plain block.
#[derive(Debug)]
pub(crate) struct Described {
    ptr: DevicePtr,
    len: usize,
    class: Class,
    /// Empty if the driver's pool has the memory.
    pub blocks: Vec<BlockId>,
    capacity: u64,
    site: Option<Arc<CallSite>>,
}

type InUse = ByClass<FxHashMap<BlockId, Range<u64>>>;

impl Described {
    pub fn if_needed(holding: &Holding, len: usize, site: Option<&Arc<CallSite>>) -> Option<Self> {
        let general = holding.general.get();
        (len > 0 && (general.is_some() || site.is_some())).then(|| Self {
            ptr: holding.ptr,
            len,
            class: general.map_or(Class::of(holding.size(len)), |it| it.class),
            blocks: general.map_or_else(|| vec![holding.block], |it| it.blocks.clone()),
            capacity: general.map_or(holding.size(len), |it| it.capacity),
            site: site.cloned(),
        })
    }

    fn block(&self, stream: usize, in_use: &mut InUse) -> Block {
        let mut pieces = take_pieces(in_use, self.class, &self.blocks);
        if self.blocks.is_empty() {
            pieces.push(self.ptr..self.ptr + self.capacity);
        }
        let mut block = Block::new(self.ptr, stream, pieces);
        block.requested_bytes = Some(self.len as u64);
        block.site = self.site.as_deref().map(Into::into);
        block
    }
}

impl Shard {
    /// The caller holds the pool's lock, so no memory is on its way between heaps.
    pub fn add_to_snapshot(&self, pool: &mut Pool, streams: &mut Streams) {
        let stream = streams.behind(&self.timeline).unwrap_or_else(|| streams.add_shard(self));
        self.state.with(|state| {
            let mut in_use = ByClass(state.heaps.0.each_ref().map(|it| it.blocks().collect()));
            let recent: Vec<_> = state.recent.blocks().collect();
            let mut idle = RangeSet::from_iter(take_pieces(&mut in_use, Class::Small, &recent));
            for lingering in &state.lingering {
                let pieces = take_pieces(&mut in_use, lingering.class, &lingering.blocks);
                let unfinished: Vec<_> =
                    lingering.until.iter().filter(|it| !self.timeline.follows(it)).collect();
                if unfinished.is_empty() {
                    idle.extend(pieces);
                    continue;
                }
                let awaited = unfinished.iter().filter_map(|it| streams.behind(&it.timeline));
                pool.pending.push(Pending::new(stream, pieces, awaited.collect()));
            }
            pool.blocks.extend(state.described.values().map(|it| it.block(stream, &mut in_use)));
            let plain = in_use.0.into_iter().flat_map(FxHashMap::into_values);
            pool.blocks.extend(plain.map(|range| Block::new(range.start, stream, vec![range])));
            pool.free.extend(merged_with_free(state, idle).map(|it| Free::new(it, Some(stream))));
            pool.requested_bytes += self.usage.requested.now();
        });
    }
}

fn take_pieces(in_use: &mut InUse, class: Class, blocks: &[BlockId]) -> Vec<Range<u64>> {
    blocks.iter().filter_map(|id| in_use[class].remove(id)).collect()
}

/// The heaps' free ranges and `idle`, merged within each span, since no range may span two segments.
fn merged_with_free(
    state: &ShardState,
    mut idle: RangeSet<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let heaps = &state.heaps.0;
    idle.extend(heaps.iter().flat_map(|heap| heap.free_ranges(0)).map(|it| it.start..it.end()));
    heaps.iter().flat_map(Heap::spans).flat_map(move |span| {
        let clip = |range: &Range<u64>| range.start.max(span.start)..range.end.min(span.end);
        idle.overlapping(&span).map(clip).collect::<Vec<_>>()
    })
}
