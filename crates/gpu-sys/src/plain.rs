//! Memory from `cuMemAlloc`.

use crate::backend::Handle;
use crate::device::Owned;
use crate::error::require;
use crate::{Device, DevicePtr, LegacyHandle, Result};

/// Device memory straight from the driver, aligned to 256 bytes.
///
/// Freeing it waits for the whole device, so a drop leaves that to [`Device::synchronize`].
#[derive(Debug)]
pub struct PlainMemory {
    ptr: DevicePtr,
    size: usize,
    owned: Owned,
}

impl Device {
    /// Allocates `size` bytes, which must not be zero.
    pub fn alloc(&self, size: usize) -> Result<PlainMemory> {
        require(size > 0, "cannot allocate zero bytes")?;
        let ptr = self.backend()?.alloc(size)?;
        Ok(PlainMemory { ptr, size, owned: Owned::new(self, Handle::Plain(ptr), None) })
    }
}

impl PlainMemory {
    /// Its first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A handle by which other processes can open it. They must close it before it is freed.
    ///
    /// The driver may put allocations under 2 MiB side by side, and then shows them all.
    pub fn legacy_handle(&self) -> Result<LegacyHandle> {
        require(self.owned.is_live(), "the memory was freed")?;
        self.owned.device().legacy_handle(self.ptr)
    }

    /// Frees it now. This waits for all work on the device, and stalls other threads' launches
    /// meanwhile. It can be tried again after a failure, and does nothing after a success.
    pub fn free(&mut self) -> Result<()> {
        self.owned.release()
    }
}
