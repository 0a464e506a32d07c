//! Sharing plain memory by CUDA's legacy handles.

use crate::backend::Handle;
use crate::device::Owned;
use crate::{Device, DevicePtr, LegacyHandle, Result};

/// Another process's plain memory, mapped into this one.
///
/// Closing it may wait for the whole device, so a drop leaves that to [`Device::synchronize`].
#[derive(Debug)]
pub struct OpenedMemory {
    ptr: DevicePtr,
    size: usize,
    owned: Owned,
}

impl Device {
    /// A handle to the plain memory that starts at `ptr`, whoever allocated it. The driver refuses
    /// mapped memory.
    pub fn legacy_handle(&self, ptr: DevicePtr) -> Result<LegacyHandle> {
        self.backend()?.legacy_handle(ptr)
    }

    /// Maps the whole allocation behind `handle`. The process that made the handle cannot.
    ///
    /// Opening one handle twice gives the same address, which stays valid until both are closed.
    pub fn open_legacy(&self, handle: LegacyHandle) -> Result<OpenedMemory> {
        let backend = self.backend()?;
        let ptr = backend.open_legacy(handle)?;
        let owned = Owned::new(self, Handle::Opened(ptr), None);
        // SAFETY: it was just opened.
        Ok(OpenedMemory { ptr, size: unsafe { backend.opened_size(ptr) }?, owned })
    }
}

impl OpenedMemory {
    /// Its first address in this process.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Closes it now, which may wait as [`PlainMemory::free`](crate::PlainMemory::free) does.
    pub fn close(&mut self) -> Result<()> {
        self.owned.release()
    }
}
