//! An open device, with its streams and events.
//!
//! These refer to each other by nature: a stream belongs to a device, whose deferred releases wait
//! for an event, which is itself a resource that the device releases.

mod capture_gate;
mod capture_status;
mod deferred;
mod directory;
mod event;
mod free_guard;
mod owned;
mod retained;
mod stream;
mod unordered;
mod wait;

use std::fmt;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use crate::backend::{Backend, Properties};
use crate::lock::{Mutex, MutexGuard, rank};
use crate::process::Admission;
use crate::{CaptureMode, MemoryInfo, Origin, PageFeatures, RawStream, Result};
use capture_gate::CaptureGate;
pub use capture_gate::{CaptureHold, CaptureNotice, HiddenCaptures};
pub use capture_status::CaptureId;
use deferred::DeferredQueues;
pub use deferred::{Deferred, UntilSynchronized};
use directory::Directory;
pub use directory::{MappedPage, PageId, PageLender};
pub use event::Event;
pub use free_guard::FreeGuard;
use free_guard::Frees;
pub use owned::Resources;
pub(crate) use owned::{Owned, Unused};
pub use retained::Attachment;
use retained::OwnCaptures;
pub(crate) use retained::{Collected, Retained};
pub use stream::{Stream, StreamId, StreamTag};
use unordered::UnorderedWork;
pub(crate) use wait::FutureWait;
use wait::Waits;

/// One GPU. Clones are cheap, and work on any thread without changing its current context.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    driver_id: u64,
    origin: Origin,
    ordinal: usize,
    frees: Frees,
    unordered: UnorderedWork,
    waits: Waits,
    capture_gate: CaptureGate,
    own_captures: OwnCaptures,
    /// Values that no graph needs any more, waiting for a safe place to be dropped.
    unretained: SegQueue<Box<dyn Send>>,
    backend: Box<dyn Backend>,
    properties: Properties,
    page_features: Mutex<rank::Leaf, PageFeatures>,
    resources: Mutex<rank::Leaf, Resources>,
    directory: Mutex<rank::PageDirectory, Directory>,
    deferred: DeferredQueues,
}

impl Device {
    pub(crate) fn new(
        driver_id: u64,
        origin: Origin,
        ordinal: usize,
        backend: Box<dyn Backend>,
    ) -> Self {
        let properties = backend.properties();
        let (resources, deferred, frees, capture_gate, own_captures, unretained) =
            Default::default();
        Self(Arc::new(Inner {
            driver_id,
            origin,
            ordinal,
            frees,
            unordered: UnorderedWork::default(),
            waits: Waits::default(),
            capture_gate,
            own_captures,
            unretained,
            backend,
            properties,
            page_features: Mutex::default(),
            resources,
            directory: Mutex::default(),
            deferred,
        }))
    }

    /// Its place in the driver's list.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// What names it in every process, whatever its ordinal there.
    pub fn uuid(&self) -> [u8; 16] {
        self.0.properties.uuid
    }

    /// The capacity in bytes.
    pub fn total_memory(&self) -> usize {
        self.0.properties.total_memory
    }

    /// The unit of pages and address ranges, or `None` if the device cannot map memory.
    pub fn page_granularity(&self) -> Option<usize> {
        self.0.properties.page_granularity
    }

    /// What its new pages get: each advertised feature that [`probe_mapping`](Self::probe_mapping) or
    /// [`can_export_pages`](Self::can_export_pages) has found to work.
    pub fn page_features(&self) -> PageFeatures {
        if self.origin().is_forked() {
            PageFeatures::default()
        } else {
            *self.0.page_features.lock()
        }
    }

    pub(crate) fn advertised_page_features(&self) -> PageFeatures {
        self.0.properties.page_features
    }

    pub(crate) fn enable_page_feature(&self, enable: impl FnOnce(&mut PageFeatures)) {
        enable(&mut self.0.page_features.lock());
    }

    /// Its address on the PCI bus, such as `0000:3B:00.0`, if it has one.
    pub fn pci_bus_id(&self) -> Option<&str> {
        self.0.properties.pci_bus_id.as_deref()
    }

    /// The host's NUMA node that the driver takes to be nearest. Drivers before CUDA 12.2 name none.
    pub fn host_numa_id(&self) -> Option<u32> {
        self.0.properties.host_numa_id
    }

    /// Whether an event can follow the work of all streams, as from CUDA 12.5 on unless
    /// [hidden captures](crate::HiddenCaptures) are expected. Without that, only a wait such as
    /// [`synchronize`](Self::synchronize) shows that the device is idle.
    pub fn has_device_events(&self) -> bool {
        self.0.properties.has_device_events && !self.expects_hidden_captures()
    }

    /// Asks the driver how much memory is free.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        self.backend()?.memory_info()
    }

    /// What this crate has acquired on the device and not yet given back to the driver.
    pub fn resources(&self) -> Resources {
        if self.origin().is_forked() { Resources::default() } else { *self.0.resources.lock() }
    }

    /// Whether all work on the device has finished. Never waits. It is always false without
    /// [device events](Self::has_device_events) and during a capture, and breaks a capture that was not announced.
    pub fn is_idle(&self) -> Result<bool> {
        let backend = self.backend()?;
        match self.hold_off_captures() {
            Ok(_hold) if self.has_device_events() => backend.is_idle(),
            _ => Ok(false),
        }
    }

    /// Whether other code has made its primary context current on this thread.
    pub fn is_current(&self) -> Result<bool> {
        self.backend()?.is_current()
    }

    /// Whether this thread's context is on this device and not its primary one: a green context, or
    /// one from `cuCtxCreate`.
    ///
    /// Other code's default streams are then that context's, and not those of this device.
    pub fn has_foreign_context(&self) -> bool {
        self.foreign_context().is_some()
    }

    /// The stream that other code on this thread means by `raw`. It differs only for a default stream
    /// under a [foreign context](Self::has_foreign_context), and is then for
    /// [`borrow_stream_of_any_context`](Self::borrow_stream_of_any_context).
    pub fn stream_as_meant(&self, raw: RawStream) -> RawStream {
        let is_default = matches!(raw, RawStream::DEFAULT | RawStream::PER_THREAD_DEFAULT);
        is_default.then(|| self.foreign_context()).flatten().map_or(raw, |it| raw.in_context(it))
    }

    #[inline]
    fn foreign_context(&self) -> Option<usize> {
        self.strict_backend().ok()?.foreign_context()
    }

    /// The process that opened it.
    #[inline]
    pub fn origin(&self) -> Origin {
        self.0.origin
    }

    /// The way to the driver. Meanwhile no capture's mode restricts this thread.
    pub(crate) fn backend(&self) -> Result<Admitted<'_>> {
        let mut backend = self.strict_backend()?;
        backend.mode_to_restore = Some(backend.exchange_capture_mode(CaptureMode::Relaxed));
        Ok(backend)
    }

    /// As `backend` and 20 ns sooner, for calls that every capture mode allows.
    #[inline]
    pub(crate) fn strict_backend(&self) -> Result<Admitted<'_>> {
        let _admission = self.origin().admit()?;
        Ok(Admitted { backend: &*self.0.backend, mode_to_restore: None, _admission })
    }

    #[inline]
    pub(crate) fn capture_gate(&self) -> &CaptureGate {
        &self.0.capture_gate
    }

    pub(crate) fn own_captures(&self) -> &OwnCaptures {
        &self.0.own_captures
    }

    pub(crate) fn directory(&self) -> MutexGuard<'_, rank::PageDirectory, Directory> {
        self.0.directory.lock()
    }

    /// Whether both come from one driver, and so can share events and pinned memory.
    pub fn shares_driver_with(&self, other: &Device) -> bool {
        self.0.driver_id == other.0.driver_id
    }
}

pub(crate) struct Admitted<'a> {
    backend: &'a dyn Backend,
    mode_to_restore: Option<CaptureMode>,
    _admission: Admission,
}

impl Drop for Admitted<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.mode_to_restore {
            self.backend.exchange_capture_mode(mode);
        }
    }
}

impl<'a> std::ops::Deref for Admitted<'a> {
    type Target = dyn Backend + 'a;

    fn deref(&self) -> &Self::Target {
        self.backend
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {:?})", self.ordinal(), self.name())
    }
}
