//! Describing where a group's memory is.

mod refusal;
mod shard;
mod streams;

use rangemap::RangeSet;
use vramp_pages::PageTable;
use vramp_placement::policy::Backing as _;
use vramp_placement::{Class, Location};
use vramp_snapshot::{Backing, BackingKind, Device, Free, PoolKind, Snapshot};

use super::Pool;
pub(super) use refusal::OomFile;
pub use streams::Streams;

impl Pool {
    /// All pools of its group.
    pub(crate) fn group_snapshot(&self, streams: &mut Streams) -> Snapshot {
        let (device, pools) = (&self.device, self.group.pools());
        let described = Device::new(device.ordinal(), device.name(), device.total_memory() as u64);
        let mut snapshot = Snapshot::new(described);
        snapshot.device.free_bytes = device.memory_info().ok().map(|info| info.free as u64);
        // First, since a pending block may wait for a stream of any pool.
        for pool in &pools {
            pool.state().shards.iter().for_each(|shard| _ = streams.add_shard(shard));
        }
        snapshot.pools.extend(pools.iter().map(|pool| pool.snapshot(streams)));
        snapshot.pools.extend(self.group.members().iter().filter_map(|it| it.snapshot(streams)));
        for pool in &mut snapshot.pools {
            pool.blocks.sort_unstable_by_key(|block| block.ptr);
            pool.free.sort_unstable_by_key(|free| free.range.start);
        }
        snapshot.streams = streams.listed();
        snapshot
    }

    pub(super) fn kind(&self) -> PoolKind {
        self.name.as_deref().map_or(PoolKind::Main, |name| PoolKind::Named(name.into()))
    }

    pub(super) fn snapshot(&self, streams: &mut Streams) -> vramp_snapshot::Pool {
        let state = self.state();
        let mut pool = pages_of(&state.table, self.kind(), self.config.strategy.to_string());
        state.shards.iter().for_each(|it| shard::add_to_snapshot(it, &mut pool, streams));
        let unowned = state.unowned.0.iter().flat_map(|heap| heap.free_ranges(0));
        pool.free.extend(unowned.map(|range| Free::new(range.start..range.end(), None)));
        drop(state);
        if let Some(outside) = self.placer.outside() {
            back_by_blocks(&mut pool);
            let reserved = outside.pool.reserved().map_or(0, |(now, _)| now as u64);
            pool.reserved_bytes = reserved.max(pool.live_bytes());
        }
        pool
    }
}

/// A pool with the usable pages or segments of `table`, and no blocks yet.
pub(super) fn pages_of(
    table: &PageTable,
    kind: PoolKind,
    strategy: String,
) -> vramp_snapshot::Pool {
    let (map, mut pool) = (table.map(), vramp_snapshot::Pool::new(kind, strategy));
    for page in map.within(0..u64::MAX).map(|range| map.around(range.start)) {
        let kind = if page.data.is_mapped() { BackingKind::Page } else { BackingKind::Segment };
        let mut backing = Backing::new(page.range.clone(), kind, page.class == Class::Small);
        backing.is_on_host = page.location() == Location::Host;
        pool.backing.push(backing);
    }
    (pool.reserved_bytes, pool.sleeping_bytes) = (table.held_bytes(), table.sleeping_bytes());
    pool
}

/// Of the driver's pool, only the live blocks are known.
fn back_by_blocks(pool: &mut vramp_snapshot::Pool) {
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
