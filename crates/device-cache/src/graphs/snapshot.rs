//! A private pool's part of a snapshot.

use super::Arena;
use crate::snapshot::{self, Block, Free, PoolKind, Streams};

impl Arena {
    pub fn kind(&self) -> PoolKind {
        PoolKind::private(self.id.get(), self.parent.name.as_deref().map(Into::into))
    }

    /// `None` if the pool is deleted.
    pub fn snapshot(&self, streams: &mut Streams) -> Option<snapshot::Pool> {
        let state = self.state();
        let store = &state.space.store;
        if state.claims.len() + store.outstanding() == 0 {
            return None;
        }
        let strategy = if store.has_pages() { "paged" } else { "segments" };
        let mut pool = snapshot::Pool::new(self.kind(), strategy.into());
        (pool.backing, pool.reserved_bytes) = (store.backing(), store.reserved());
        pool.free.extend(state.space.free.iter().map(|(range, _)| Free::new(range.clone(), None)));
        for live in state.live.values() {
            let mut pieces = live.place.pieces.clone();
            pieces.sort_unstable_by_key(|piece| piece.start);
            let mut block = Block::new(live.place.ptr, streams.index_of(&live.stream), pieces);
            let site = live.site.as_deref();
            block.site = Some(site.map_or_else(|| snapshot::site_at(live.location), Into::into));
            block.requested_bytes = Some(live.len as u64);
            pool.requested_bytes += live.len as u64;
            pool.blocks.push(block);
        }
        Some(pool)
    }
}
