//! Page-locked host memory.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::Handle;
use crate::device::Owned;
use crate::error::require;
use crate::{Device, HostCaching, Result};

/// Host memory that every device of the driver can copy from and to in the background.
///
/// One copy cannot span two of these, even if they are adjacent. Unpinning waits for the whole
/// device, so a drop leaves that to [`Device::synchronize`].
#[derive(Debug)]
pub struct PinnedMemory {
    address: usize,
    size: usize,
    owned: Owned,
}

impl Device {
    /// Has the driver allocate and pin `size` bytes, which must not be zero.
    pub fn alloc_pinned(&self, size: usize, caching: HostCaching) -> Result<PinnedMemory> {
        require(size > 0, "cannot pin zero bytes")?;
        let address = self.backend()?.alloc_pinned(size, caching)?;
        Ok(PinnedMemory { address, size, owned: Owned::new(self, Handle::Pinned(address), None) })
    }

    /// Pins `memory`, and keeps `owner` until it is unpinned. So no path, not even a failed call or
    /// a panic, unmaps memory that is still registered, after which copies would deliver old bytes.
    ///
    /// # Safety
    /// `memory` must be readable and writable, and stay mapped until `owner` is dropped.
    pub unsafe fn register_host(
        &self,
        memory: NonNull<[u8]>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<PinnedMemory> {
        let (address, size) = (memory.cast::<u8>().expose_provenance().get(), memory.len());
        require(size > 0, "cannot pin zero bytes")?;
        require(address.checked_add(size).is_some(), "the range passes the last address")?;
        // SAFETY: the registration will hold the owner.
        unsafe { self.backend()?.register_host(address, size) }?;
        let owned = Owned::new(self, Handle::Registration(address), Some(owner));
        Ok(PinnedMemory { address, size, owned })
    }
}

impl PinnedMemory {
    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Unpins it now, and then frees it or lets go of its owner. This waits for all work on its
    /// device, but not on others, and stalls other threads' launches meanwhile. It can be tried
    /// again after a failure, and does nothing after a success.
    pub fn free(&mut self) -> Result<()> {
        self.owned.release()
    }
}
