//! Blocks and pages at addresses that the caller chooses, as a framework's restored graphs need.

use gpu_sys::DevicePtr;
use vramp_pages::FixedRange;
use vramp_placement::{Class, Heap};

use super::Pool;
use super::exchange::give;
use crate::error::{ErrorKind, Result};
use crate::placement::Placement;
use crate::request::BlockRequest;
use crate::shard::Shard;

impl Pool {
    /// Places and counts a buffer at `ptr`, in memory that is idle for `shard`.
    pub(crate) fn alloc_at(
        &self,
        shard: &Shard,
        request: &BlockRequest<'_>,
        ptr: DevicePtr,
    ) -> Result<Placement> {
        self.group.poll_deferred_frees();
        let mut state = self.state();
        self.check_awake()?;
        let (pieces, alias) =
            state.pages().primary_ranges(ptr..ptr.saturating_add(request.shape.size));
        for class in [Class::Small, Class::Large] {
            give(shard, class, state.take_unowned(class));
        }
        let placement = shard.with_flushed(|own| {
            let holds_all = |heap: &Heap| pieces.iter().all(|it| heap.free_around(it).is_some());
            let class =
                [Class::Small, Class::Large].into_iter().find(|&it| holds_all(&own.heaps[it]))?;
            let heap = &mut own.heaps[class];
            let carve = |piece| Some(heap.carve(&heap.free_around(&piece)?, piece).id);
            let blocks = pieces.iter().cloned().map(carve).collect::<Option<_>>()?;
            let placement = Placement::of_blocks((ptr, request.shape.size), class, blocks, alias);
            shard.admit(own, &placement, request);
            Some(placement)
        });
        placement.ok_or_else(|| ErrorKind::NotIdle(ptr).into())
    }

    /// Gives `shard` new pages at those addresses. Says whether there was room.
    pub(crate) fn add_fixed(&self, shard: &Shard, fixed: &FixedRange) -> Result<bool> {
        let mut state = self.state();
        self.check_awake()?;
        Ok(state.table.add_fixed(fixed)?.map(|it| give(shard, fixed.class(), it)).is_some())
    }
}
