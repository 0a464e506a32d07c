//! One allocation that processes share, and the one owner of its mapping in this process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use device_cache::{Buffer, Instance};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{Device, DevicePtr, LegacyHandle, Mapping, OpenedMemory, Page, PlainMemory, Stream};

use crate::error::require;
use crate::internals::INTERNALS;
use crate::pacing::drop_when;
use crate::{Backing, ErrorKind, Result};

/// Below this, the driver would put other plain memory behind the same legacy handle.
const LEGACY_GRANULE: usize = 2 << 20;
/// No memory is longer, whatever a peer says.
pub(crate) const MAX_LEN: u64 = 1 << 48;

/// Whoever queues work on a segment holds it until that has ended, so its drop needs no wait.
pub(crate) struct Segment {
    pub device: Device,
    pub ptr: DevicePtr,
    pub len: usize,
    /// Shared only with a thread that waits for the zeroing.
    memory: Arc<Memory>,
    /// The end of the zeroing of a new one.
    zeroed: Option<SyncPoint>,
}

enum Memory {
    Page { _mapping: Unmapping, page: Page },
    Plain(PlainMemory, LegacyHandle),
    Opened(OpenedMemory),
}

/// A mapping that no work uses when it is dropped, and so need not wait for a synchronisation.
pub(crate) struct Unmapping(pub Mapping);

/// How a segment travels.
pub(crate) type Export = (Option<[u8; 64]>, Option<OwnedFd>);

/// The unit of a segment's length.
pub(crate) fn granule(device: &Device, backing: Backing) -> usize {
    device.page_granularity().filter(|_| backing == Backing::Pages).unwrap_or(LEGACY_GRANULE)
}

impl Segment {
    fn new(device: &Device, ptr: DevicePtr, len: usize, memory: Memory) -> Self {
        Self { device: device.clone(), ptr, len, memory: Arc::new(memory), zeroed: None }
    }

    /// Gets memory, and queues zeroing it: it may hold what this process had kept there in private.
    pub fn create(stream: &Stream, len: usize, backing: Backing) -> Result<Self> {
        let device = stream.device();
        let mut segment = match backing {
            Backing::Pages => Self::mapped(device, device.create_exportable_page(len)?)?,
            Backing::Legacy => {
                let memory = device.alloc(len)?;
                let (ptr, handle) = (memory.ptr(), memory.legacy_handle()?);
                Self::new(device, ptr, len, Memory::Plain(memory, handle))
            }
        };
        // SAFETY: the memory is new, and nothing uses or unmaps it before the fill has ended.
        unsafe { stream.fill(segment.ptr, len, 0) }?;
        segment.zeroed = Some(SyncPoint::end_of(stream));
        Ok(segment)
    }

    /// Maps what a peer has sent, which is at least `len` bytes long.
    pub fn import(device: &Device, len: u64, export: Export) -> Result<Self> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        match export {
            (Some(handle), _) => {
                let memory = device.open_legacy(LegacyHandle::from_bytes(handle))?;
                let (ptr, size) = (memory.ptr(), memory.size());
                require(len <= size, ErrorKind::Malformed("longer than its memory"))?;
                Ok(Self::new(device, ptr, size, Memory::Opened(memory)))
            }
            (None, Some(descriptor)) => {
                require(len as u64 <= MAX_LEN, ErrorKind::Malformed("longer than any memory"))?;
                Self::mapped(device, device.import_page(descriptor.as_fd(), len)?)
            }
            (None, None) => Err(ErrorKind::Malformed("without its descriptor").into()),
        }
    }

    fn mapped(device: &Device, page: Page) -> Result<Self> {
        let addresses = device.reserve_addresses(page.size())?;
        let mapping = addresses.map(addresses.start(), &page)?;
        let (ptr, len) = (mapping.ptr(), mapping.size());
        Ok(Self::new(device, ptr, len, Memory::Page { _mapping: Unmapping(mapping), page }))
    }

    /// Whether a new one may be used and exported. Never waits, but the simulator takes it for a wait.
    pub fn is_zeroed(&self) -> Result<bool> {
        self.zeroed.as_ref().map_or(Ok(true), |zeroed| {
            Ok(zeroed.is_done()? || zeroed.is_done_if_awaited() == Ok(true))
        })
    }

    /// A descriptor keeps the memory from the driver, so none is kept: each peer gets a new one.
    pub fn export(&self) -> Result<Export> {
        match &*self.memory {
            Memory::Page { page, .. } => Ok((None, Some(page.export()?))),
            _ => Ok((self.legacy_handle().map(|handle| handle.to_bytes()), None)),
        }
    }

    pub fn legacy_handle(&self) -> Option<LegacyHandle> {
        if let Memory::Plain(_, handle) = *self.memory { Some(handle) } else { None }
    }

    /// The address of `len` bytes at `offset`, if they lie in it.
    pub fn ptr_to(&self, offset: u64, len: u64) -> Option<DevicePtr> {
        offset.checked_add(len).filter(|&end| end <= self.len as u64).map(|_| self.ptr + offset)
    }

    pub fn is_legacy(&self) -> bool {
        !matches!(*self.memory, Memory::Page { .. })
    }

    /// Drops this reference, and says whether it could. Freeing or closing legacy memory waits for all work,
    /// so the last holder does that only on an idle device, unless it `may_wait` or the driver cannot
    /// say. A plain drop would leave it to the next synchronisation.
    pub fn try_release(this: &mut Option<Arc<Self>>, may_wait: bool) -> bool {
        let Some(mut segment) = this.take().and_then(Arc::into_inner) else { return true };
        let may_wait = may_wait || !segment.device.has_device_events();
        let is_free_to = !segment.is_legacy() || may_wait || segment.device.is_idle() != Ok(false);
        let outcome = match Arc::get_mut(&mut segment.memory) {
            Some(Memory::Plain(memory, _)) if is_free_to => memory.free(),
            Some(Memory::Opened(memory)) if is_free_to => memory.close(),
            _ => Ok(()),
        };
        use gpu_sys::ErrorKind::{CaptureOpen, HeldOff};
        if !is_free_to || outcome.is_err_and(|error| matches!(error.kind(), CaptureOpen | HeldOff))
        {
            *this = Some(Arc::new(segment));
        }
        this.is_none()
    }

    /// A buffer over a part of it, which holds it until the work on that has ended.
    ///
    /// # Safety
    /// As for [`Instance::wrap`].
    pub unsafe fn into_buffer(
        self: Arc<Self>,
        instance: &Instance,
        ptr: DevicePtr,
        len: usize,
    ) -> Result<Buffer> {
        // SAFETY: passed on to the caller.
        Ok(unsafe {
            instance.wrap(ptr, len, move |fence| drop_when(self, INTERNALS.points(fence)))
        }?)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some(zeroed) = self.zeroed.take().filter(|_| self.device.origin().is_usable()) {
            drop_when(self.memory.clone(), vec![zeroed]);
        }
    }
}

impl Drop for Unmapping {
    fn drop(&mut self) {
        // After a failure, the mapping's own drop defers it.
        let _ = self.0.unmap();
    }
}
