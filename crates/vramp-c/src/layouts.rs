//! Saving which blocks of a pool are live, and making exactly those live again.

use std::collections::BTreeMap;

use gpu_sys::DevicePtr;

use crate::books::Block;
use crate::memory::Memory;
use crate::parts::Part;
use crate::status::Result;
use crate::{PoolId, Status};

/// The blocks that were live in a pool at one moment, without their contents.
pub struct Layout {
    memory: &'static Memory,
    pool: PoolId,
    /// The bytes that were asked for each block.
    blocks: BTreeMap<DevicePtr, usize>,
    parts: Vec<(Part, device_cache::graphs::Layout)>,
}

impl Memory {
    /// The address and the length of each live block of the pool, in address order.
    pub fn blocks_in(&self, pool: PoolId) -> BTreeMap<DevicePtr, usize> {
        self.books.with(|books| {
            let blocks = books.blocks().filter(|block| block.pool() == pool);
            blocks.map(|block| (block.buffer.ptr(), block.len)).collect()
        })
    }

    /// The pool's parts, once no freed block still counts as live in them.
    fn settle(&self, pool: PoolId) -> Result<Vec<Part>> {
        let is_of_pool = |block: &Block| block.pool() == pool;
        self.outlast_pending(is_of_pool)?;
        if self.routes.lead_to(pool) || self.pending.map(is_of_pool).contains(&true) {
            let message = "the pool is being allocated from, or a stream still uses a freed block";
            return Err(Status::InUse.because(message));
        }
        self.parts_of(pool)
    }
}

impl Layout {
    pub(crate) fn save(memory: &'static Memory, pool: PoolId) -> Result<Self> {
        let save = |part: Part| part.memory.save_layout().map(|layout| (part, layout));
        let parts = memory.settle(pool)?.into_iter().map(save).collect::<Result<_, _>>()?;
        Ok(Self { memory, pool, blocks: memory.blocks_in(pool), parts })
    }

    pub(crate) fn restore(&self) -> Result<()> {
        let Self { memory, pool, .. } = *self;
        memory.check_not_forked()?;
        let is_there = |part: &Part, now: &[Part]| now.iter().any(|it| it.id == part.id);
        let now = memory.settle(pool)?;
        if !self.parts.iter().all(|(part, _)| is_there(part, &now)) {
            return Err(Status::InvalidArgument.because("the layout's pool has been released"));
        }
        for (ptr, len) in memory.blocks_in(pool) {
            if self.blocks.get(&ptr) != Some(&len) {
                memory.free(ptr);
            }
        }
        memory.settle(pool)?;
        for (part, layout) in &self.parts {
            // SAFETY: the blocks return to the one stream that uses the part, and none is pending.
            for buffer in unsafe { part.memory.restore_layout_unordered(layout) }? {
                let len = self.blocks.get(&buffer.ptr()).copied().unwrap_or(buffer.len());
                memory.add(Block::new(buffer, len, part.owner.raw).in_pool(pool, part.owner.id()));
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Layout").field(&self.pool).finish()
    }
}
