//! Saving which blocks of a pool are live, and making exactly those live again.

use std::collections::BTreeMap;

use gpu_sys::DevicePtr;
use graph_pool::framework::{PoolLayout, PoolName};

use crate::blocks::LiveBlock;
use crate::device::DeviceState;
use crate::status::Result;

/// The blocks that were live in a pool at one moment, without their contents.
pub struct Layout {
    device: &'static DeviceState,
    layout: PoolLayout,
    /// The bytes that were asked for each block.
    blocks: BTreeMap<DevicePtr, usize>,
}

impl Layout {
    pub(crate) fn save(device: &'static DeviceState, pool: PoolName) -> Result<Self> {
        Ok(Self {
            device,
            layout: device.framework.save_layout(pool)?,
            blocks: device.blocks_in(pool),
        })
    }

    /// # Safety
    /// As for [`DeviceState::alloc`].
    pub(crate) unsafe fn restore(&self) -> Result<()> {
        let Self { device, layout, blocks } = self;
        device.check_not_forked()?;
        let free_surplus = || {
            let live = device.blocks_in(layout.pool).into_iter();
            live.filter(|(ptr, len)| blocks.get(ptr) != Some(len))
                .for_each(|(ptr, _)| _ = device.blocks.free_any(ptr));
        };
        let add = |buffer: device_cache::Buffer, stream, owner| {
            let len = blocks.get(&buffer.ptr()).copied().unwrap_or(buffer.len());
            device
                .blocks
                .add(LiveBlock::new(device.home, buffer, len, stream).in_pool(layout.pool, owner));
        };
        // SAFETY: passed on to the caller.
        Ok(unsafe { device.framework.restore_layout(layout, free_surplus, add) }?)
    }
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Layout").field(&self.layout).finish()
    }
}
