//! Saved layouts of a framework's pools.

use device_cache::Buffer;
use gpu_sys::{RawStream, StreamId};

use super::subpool::Subpool;
use super::{Deferred, Error, Framework, PoolName, Result};
use crate::internals::INTERNALS;
use crate::layout::Layout;

/// The blocks that were live in each subpool of a pool. It keeps their addresses mapped.
pub struct PoolLayout {
    /// That pool.
    pub pool: PoolName,
    subpools: Vec<(Subpool, Layout)>,
}

impl Framework {
    /// Saves which blocks of a pool are live.
    pub fn save_layout(&self, pool: PoolName) -> Result<PoolLayout> {
        let save = |it: Subpool| it.memory.save_layout().map(|layout| (it, layout));
        let subpools = self.settle(pool)?.into_iter().map(save).collect::<Result<_, _>>()?;
        Ok(PoolLayout { pool, subpools })
    }

    /// Makes exactly those blocks live again. `free_surplus` must free the pool's other blocks, and
    /// `revived` is given each new buffer with the handle and the [id](super::Caller::id) of its stream.
    ///
    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub unsafe fn restore_layout(
        &self,
        layout: &PoolLayout,
        free_surplus: impl FnOnce(),
        mut revived: impl FnMut(Buffer, RawStream, Option<StreamId>),
    ) -> Result<()> {
        let now = self.settle(layout.pool)?;
        if !layout.subpools.iter().all(|(saved, _)| now.iter().any(|it| it.id() == saved.id())) {
            return Err(Error::Invalid("the layout's pool has been released".into()));
        }
        now.iter().map(|it| it.memory.arena()).try_for_each(|it| it.check_awake(&it.state()))?;
        free_surplus();
        self.settle(layout.pool)?;
        for (Subpool { memory, owner, .. }, layout) in &layout.subpools {
            // SAFETY: the blocks return to the one stream that uses the subpool, and none is pending.
            for buffer in unsafe { memory.restore_layout_unordered(layout) }? {
                revived(buffer, owner.raw, owner.id());
            }
        }
        Ok(())
    }

    /// The pool's subpools, once no freed block still counts as live in them.
    fn settle(&self, pool: PoolName) -> Result<Vec<Subpool>> {
        let subpools = self.subpools_of(pool)?;
        let is_of_pool =
            |it: &Deferred| subpools.iter().any(|own| it.value.graph_pool() == Some(own.id()));
        self.wait_for_deferred_frees(is_of_pool)?;
        let group = &INTERNALS.pool(&self.cache).group;
        if self.is_routed_to(pool) || group.deferred_frees.inspect(|it| it.iter().any(is_of_pool)) {
            return Err(Error::InUse(
                "the pool is being allocated from, or a stream still uses a freed block",
            ));
        }
        Ok(subpools)
    }
}

impl std::fmt::Debug for PoolLayout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pool.fmt(f)
    }
}
