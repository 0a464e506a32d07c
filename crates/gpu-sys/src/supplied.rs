//! Device memory that other code supplies.

use std::fmt;
use std::sync::Arc;

use crate::error::require;
use crate::{Deferred, Device, DevicePtr, Error, ErrorKind, Result, unless_it_panics};

/// What a segment's address must be a multiple of, as for `cuMemAlloc`.
const ALIGNMENT: u64 = 256;

/// Hands out *segments* of device memory in place of the driver, as `ncclMemAlloc` does.
///
/// No capture's mode restricts the calling thread during either call.
///
/// # Safety
/// A segment must be usable by the device, and by nothing else, until it is given back.
pub unsafe trait SegmentSource: Send + Sync {
    /// The address of `len` bytes, aligned to 256, or `None` if it has no room.
    fn alloc(&self, len: usize) -> Option<DevicePtr>;

    /// Takes a segment back.
    ///
    /// # Safety
    /// It must have come from [`alloc`](Self::alloc) with this `len`, and no work may still use it.
    unsafe fn free(&self, ptr: DevicePtr, len: usize);
}

/// A segment from a [`SegmentSource`]. Work may still use it, so a drop leaves giving it back to
/// [`Device::synchronize`].
#[derive(Debug)]
pub struct SuppliedMemory {
    device: Device,
    ptr: DevicePtr,
    size: usize,
    /// `None` once it has been given back.
    source: Option<Arc<dyn SegmentSource>>,
}

impl Device {
    /// Gets `size` bytes from `source`. If that has no room, or panics, the error is out-of-memory.
    pub fn alloc_from(
        &self,
        source: &Arc<dyn SegmentSource>,
        size: usize,
    ) -> Result<SuppliedMemory> {
        require(size > 0, "cannot allocate zero bytes")?;
        let ptr = self.unrestricted(|| source.alloc(size))?.flatten().ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, "the pool's own allocator gave no memory")
        })?;
        let mut memory =
            SuppliedMemory { device: self.clone(), ptr, size, source: Some(source.clone()) };
        if ptr == 0 || !ptr.is_multiple_of(ALIGNMENT) || ptr.checked_add(size as u64).is_none() {
            memory.free()?;
            let message =
                format!("the pool's own allocator gave {ptr:#x}, not aligned to 256 bytes");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(memory)
    }

    /// Runs other code, which may take any time, free of the restrictions of captures.
    fn unrestricted<T>(&self, body: impl FnOnce() -> T) -> Result<Option<T>> {
        let mode = self.strict_backend()?.exchange_capture_mode(crate::CaptureMode::Relaxed);
        let outcome = unless_it_panics(body);
        drop(self.strict_backend().map(|backend| backend.exchange_capture_mode(mode)));
        Ok(outcome)
    }
}

impl SuppliedMemory {
    /// Its first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Gives it back now, without waiting: whoever queued work on it must have seen that finish.
    /// It does nothing the second time.
    pub fn free(&mut self) -> Result<()> {
        let Some(source) = self.source.clone() else { return Ok(()) };
        // SAFETY: it came from there, and only `unsafe` code can have queued work on it.
        self.device.unrestricted(|| unsafe { source.free(self.ptr, self.size) })?;
        self.source = None;
        Ok(())
    }
}

impl Deferred for SuppliedMemory {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        after_synchronize && self.free().is_ok()
    }

    fn needs_synchronize(&self) -> bool {
        true
    }
}

impl Drop for SuppliedMemory {
    fn drop(&mut self) {
        if let source @ Some(_) = self.source.take() {
            self.device.defer(Self { device: self.device.clone(), source, ..*self });
        }
    }
}

impl fmt::Debug for dyn SegmentSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SegmentSource")
    }
}
