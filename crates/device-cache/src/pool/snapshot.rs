//! A pool's part of a snapshot.

use rangemap::RangeSet;

use super::Pool;
use crate::snapshot::{self, Backing, BackingKind, Free, PoolKind, Streams};

impl Pool {
    pub fn kind(&self) -> PoolKind {
        self.name.as_deref().map_or(PoolKind::Main, |name| PoolKind::Named(name.into()))
    }

    pub fn list_streams(&self, streams: &mut Streams) {
        self.state().shards.iter().for_each(|shard| _ = streams.add_shard(shard));
    }

    pub fn snapshot(&self, streams: &mut Streams) -> snapshot::Pool {
        let mut pool = snapshot::Pool::new(self.kind(), self.config.strategy.to_string());
        let state = self.state();
        state.shards.iter().for_each(|shard| shard.add_to_snapshot(&mut pool, streams));
        let unowned = state.unowned.0.iter().flat_map(|heap| heap.free_ranges(0));
        pool.free.extend(unowned.map(|range| Free::new(range.start..range.end(), None)));
        (pool.backing, pool.reserved_bytes) = (state.store.backing(), state.store.reserved());
        drop(state);
        if let Some(outside) = self.placer.outside() {
            back_by_blocks(&mut pool);
            let reserved = outside.pool.reserved().map_or(0, |(now, _)| now as u64);
            pool.reserved_bytes = reserved.max(pool.live_bytes());
        }
        pool
    }
}

/// Of the driver's pool, only the live blocks are known.
fn back_by_blocks(pool: &mut snapshot::Pool) {
    // A block that another thread is freeing counts here until after the driver has it back, and
    // may have handed it out again. Either of the two then stands for those bytes.
    let mut taken = RangeSet::new();
    for block in std::mem::take(&mut pool.blocks) {
        let range = block.pieces[0].clone();
        if taken.overlaps(&range) {
            pool.requested_bytes -= block.requested_bytes.unwrap_or(0);
        } else {
            taken.insert(range.clone());
            pool.backing.push(Backing::new(range, BackingKind::DriverPool, false));
            pool.blocks.push(block);
        }
    }
}
