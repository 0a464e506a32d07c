//! Every allocator behind one interface.

pub mod driver_pool;
pub mod ours;
pub mod shim;

use anyhow::Result;

/// An allocator with streams that are numbered from zero.
pub trait Subject: Sync {
    type Block: Send;

    fn ptr(block: &Self::Block) -> gpu_sys::DevicePtr;

    /// Returns all memory, none of which is live. A pool of fixed size restarts with `pool_bytes`.
    fn reset(&mut self, pool_bytes: usize) -> Result<()>;
    fn alloc(&self, bytes: usize, stream: usize) -> Option<Self::Block>;
    /// `bytes` and `stream` are those of the allocation.
    fn free(&self, block: Self::Block, bytes: usize, stream: usize);

    /// Returns idle memory to the driver.
    fn trim(&self) -> Result<()> {
        anyhow::bail!("this allocator cannot be trimmed")
    }

    fn driver_calls(&self) -> Option<u64> {
        None
    }
}
