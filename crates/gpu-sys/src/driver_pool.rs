//! The driver's own stream-ordered allocator, `cuMemAllocFromPoolAsync`.

use std::sync::Arc;

use crate::backend::{Handle, RawPool};
use crate::device::Owned;
use crate::error::require;
use crate::{Device, DevicePtr, PoolSharing, Result, Stream};

/// A memory pool of the driver, which keeps what it has got until it is trimmed.
#[derive(Debug)]
pub struct DriverPool {
    raw: RawPool,
    owned: Arc<Owned>,
}

/// Memory from a [`DriverPool`]. Unless it is [freed on a stream](Self::free_on), a drop leaves it
/// to [`Device::synchronize`].
#[derive(Debug)]
pub struct PoolMemory {
    ptr: DevicePtr,
    owned: Owned,
}

impl Device {
    /// Creates a pool. The driver may round `max_size` up.
    pub fn new_driver_pool(
        &self,
        sharing: PoolSharing,
        max_size: Option<usize>,
    ) -> Result<DriverPool> {
        let raw = self.backend()?.create_pool(sharing, max_size)?;
        Ok(DriverPool { raw, owned: Arc::new(Owned::new(self, Handle::Pool(raw), None)) })
    }
}

impl DriverPool {
    /// Allocates `size` bytes, not zero, for work that is ordered after this call on `stream`.
    pub fn alloc(&self, stream: &Stream, size: usize) -> Result<PoolMemory> {
        let device = self.owned.device();
        require(size > 0, "cannot allocate zero bytes")?;
        require(stream.device() == device, "the pool and the stream differ in device")?;
        // SAFETY: both handles are borrowed from their owners, and are of this device.
        let ptr = unsafe { device.backend()?.alloc_from_pool(self.raw, stream.handle()?, size) }?;
        let owned = Owned::new(device, Handle::PoolMemory(ptr), Some(self.owned.clone()));
        Ok(PoolMemory { ptr, owned })
    }

    /// The bytes that the pool holds now, and the most that it has held.
    pub fn reserved(&self) -> Result<(usize, usize)> {
        // SAFETY: `self` owns the handle.
        unsafe { self.owned.device().backend()?.pool_reserved(self.raw) }
    }

    /// Lowers the peak to the present value.
    pub fn reset_peak(&self) -> Result<()> {
        // SAFETY: `self` owns the handle.
        unsafe { self.owned.device().backend()?.reset_pool_peak(self.raw) }
    }

    /// Returns the memory whose frees a synchronisation has covered. Polling an event is not enough.
    pub fn trim(&self) -> Result<()> {
        // SAFETY: `self` owns the handle.
        unsafe { self.owned.device().backend()?.trim_pool(self.raw) }
    }
}

impl PoolMemory {
    /// Its first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Frees it after the work now queued on `stream`, ahead of which all its uses must be ordered.
    /// It can be tried again after a failure, and does nothing after a success.
    pub fn free_on(&mut self, stream: &Stream) -> Result<()> {
        require(
            stream.device() == self.owned.device(),
            "the memory and the stream differ in device",
        )?;
        stream.device().check_ordered()?;
        let (ptr, raw) = (self.ptr, stream.handle()?);
        // SAFETY: the stream is borrowed from its owner, and the memory is freed only once.
        self.owned.release_by(|backend, _| unsafe { backend.free_to_pool(ptr, raw) })
    }
}
