//! One allocation that processes share, and the one owner of its mapping in this process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use device_cache::{Buffer, Fence, Instance};
use gpu_sys::{
    Device, DevicePtr, Event, LegacyHandle, Mapping, OpenedMemory, Page, PlainMemory, Stream,
};

use crate::error::require;
use crate::pacing::{gpu_pause, has_ended, spawn};
use crate::{Backing, ErrorKind, Result};

/// Below this, the driver would put other plain memory behind the same legacy handle.
const LEGACY_GRANULE: usize = 2 << 20;

/// Whoever queues work on a segment holds it until that has ended, so its drop needs no wait.
pub(crate) struct Segment {
    pub device: Device,
    pub ptr: DevicePtr,
    pub len: usize,
    memory: Memory,
    /// Follows the zeroing of a new one.
    zeroed: Option<Event>,
}

enum Memory {
    Page(Mapping, Page),
    Plain(PlainMemory, LegacyHandle),
    Opened(OpenedMemory),
}

/// How a segment travels.
pub(crate) type Export = (Option<LegacyHandle>, Option<OwnedFd>);

/// The unit of a segment's length.
pub(crate) fn granule(device: &Device, backing: Backing) -> usize {
    device.page_granularity().filter(|_| backing == Backing::Pages).unwrap_or(LEGACY_GRANULE)
}

impl Segment {
    /// Gets memory, and queues zeroing it: it may hold what this process had kept there in private.
    pub fn create(stream: &Stream, len: usize, backing: Backing) -> Result<Self> {
        let (device, zeroed) = (stream.device(), stream.device().new_event()?);
        let mut segment = match backing {
            Backing::Pages => Self::mapped(device, device.create_exportable_page(len)?)?,
            Backing::Legacy => {
                let memory = device.alloc(len)?;
                let (ptr, handle) = (memory.ptr(), memory.legacy_handle()?);
                Self {
                    device: device.clone(),
                    ptr,
                    len,
                    memory: Memory::Plain(memory, handle),
                    zeroed: None,
                }
            }
        };
        // SAFETY: the memory is new, and nothing uses or unmaps it before the event.
        unsafe { stream.fill(segment.ptr, len, 0) }?;
        if let Err(error) = zeroed.record(stream) {
            // Nothing else would keep the drop from unmapping it under the fill.
            let _ = stream.synchronize();
            return Err(error.into());
        }
        segment.zeroed = Some(zeroed);
        Ok(segment)
    }

    /// Maps what a peer has sent, which is at least `len` bytes long.
    pub fn import(device: &Device, len: u64, export: Export) -> Result<Self> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        match export {
            (Some(handle), _) => {
                let memory = device.open_legacy(handle)?;
                let (ptr, size) = (memory.ptr(), memory.size());
                require(len <= size, ErrorKind::Malformed("longer than its memory"))?;
                Ok(Self {
                    device: device.clone(),
                    ptr,
                    len: size,
                    memory: Memory::Opened(memory),
                    zeroed: None,
                })
            }
            (None, Some(descriptor)) => {
                require(len <= 1 << 48, ErrorKind::Malformed("longer than any memory"))?;
                Self::mapped(device, device.import_page(descriptor.as_fd(), len)?)
            }
            (None, None) => Err(ErrorKind::Malformed("without its descriptor").into()),
        }
    }

    fn mapped(device: &Device, page: Page) -> Result<Self> {
        let addresses = device.reserve_addresses(page.size())?;
        let mapping = addresses.map(addresses.start(), &page)?;
        let (ptr, len) = (mapping.ptr(), mapping.size());
        Ok(Self {
            device: device.clone(),
            ptr,
            len,
            memory: Memory::Page(mapping, page),
            zeroed: None,
        })
    }

    /// Whether a new one may be used and exported. Never waits.
    pub fn is_zeroed(&self) -> Result<bool> {
        self.zeroed.as_ref().map_or(Ok(true), |zeroed| Ok(zeroed.wait_timeout(Duration::ZERO)?))
    }

    /// A descriptor keeps the memory from the driver, so none is kept: each peer gets a new one.
    pub fn export(&self) -> Result<Export> {
        match &self.memory {
            Memory::Page(_, page) => Ok((None, Some(page.export()?))),
            _ => Ok((self.legacy_handle(), None)),
        }
    }

    pub fn legacy_handle(&self) -> Option<LegacyHandle> {
        if let Memory::Plain(_, handle) = self.memory { Some(handle) } else { None }
    }

    /// The address of `len` bytes at `offset`, if they lie in it.
    pub fn ptr_to(&self, offset: u64, len: u64) -> Option<DevicePtr> {
        offset.checked_add(len).filter(|&end| end <= self.len as u64).map(|_| self.ptr + offset)
    }

    /// Lets go of it, unless this is the last hold on legacy memory and the device is busy: freeing
    /// or closing that waits for all work. A plain drop would leave it to the next synchronisation.
    pub fn try_let_go(this: &mut Option<Arc<Self>>) -> bool {
        let Some(segment) = this.as_ref() else { return true };
        let is_page = matches!(segment.memory, Memory::Page(..));
        let is_busy =
            || segment.device.frees_are_held_off() || segment.device.is_idle() == Ok(false);
        if !is_page && Arc::strong_count(segment) == 1 && is_busy() {
            return false;
        }
        // After a failure, the drop defers it.
        let _ = match this.take().and_then(Arc::into_inner).as_mut().map(|it| &mut it.memory) {
            Some(Memory::Plain(memory, _)) => memory.free(),
            Some(Memory::Opened(memory)) => memory.close(),
            _ => Ok(()),
        };
        true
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
        Ok(unsafe { instance.wrap(ptr, len, move |fence| self.drop_after(fence)) }?)
    }

    /// Takes a thread for that unless the work has ended, since the program may never call again.
    fn drop_after(self: Arc<Self>, fence: Fence) {
        if has_ended(&fence) {
            return;
        }
        // If no thread starts, the memory is lost rather than unmapped under the work.
        let segment = std::mem::ManuallyDrop::new(self);
        let wait = move || {
            let start = Instant::now();
            while !has_ended(&fence) {
                std::thread::sleep(gpu_pause(start.elapsed()));
            }
            drop(std::mem::ManuallyDrop::into_inner(segment));
        };
        if let Err(error) = spawn("vramp-unmap", wait) {
            tracing::warn!(%error, "shared memory stays mapped");
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // Otherwise, and after a failure, the mapping's own drop defers it.
        if self.is_zeroed() == Ok(true)
            && let Memory::Page(mapping, _) = &mut self.memory
        {
            let _ = mapping.unmap();
        }
    }
}
