//! Streams, owned and borrowed.

use std::sync::Arc;

use crate::error::require;
use crate::owned::{Handle, Owned};
use crate::{Device, Event, Result};

/// A driver's stream handle: a `CUstream` as an integer. The driver reuses these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(usize);

impl RawStream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);
    pub(crate) const PER_THREAD_DEFAULT: Self = Self(2);

    /// Wraps a `CUstream`.
    pub fn from_ptr(stream: *mut std::ffi::c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// The `CUstream`.
    pub fn as_ptr(self) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Tells a driver's streams apart. Unlike a handle, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub(crate) u64);

/// A queue of GPU work. The last clone destroys an owned stream, and queued work still runs.
///
/// # Queueing work on memory
/// The methods that take a [`DevicePtr`](crate::DevicePtr) are `unsafe`. Their caller must see that
/// - each range lies in one plain allocation or in adjacent mappings, which the caller may use;
/// - it is not freed, unmapped or reused before the work is ordered ahead of that;
/// - other work on the same bytes is ordered before or after, unless both only read.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    raw: RawStream,
    id: StreamId,
    owned: Option<Owned>,
}

impl Device {
    /// Creates a stream that does not synchronise with the default stream.
    pub fn new_stream(&self) -> Result<Stream> {
        let raw = self.backend().create_stream()?;
        // SAFETY: the stream will own the handle.
        unsafe { self.wrap_stream(raw, Some(Owned::new(self, Handle::Stream(raw), None))) }
    }

    /// The legacy default stream.
    pub fn default_stream(&self) -> Result<Stream> {
        // SAFETY: the default stream lives as long as the context, which is never released.
        unsafe { self.wrap_stream(RawStream::DEFAULT, None) }
    }

    /// Uses a stream that other code owns, and never destroys it.
    ///
    /// Refused are a stream of another context, one under graph capture, and the per-thread
    /// default stream, whose handle means another stream on each thread.
    ///
    /// # Safety
    /// `raw` must be a live stream of this driver until the result and all its clones are dropped.
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Stream> {
        require(
            raw != RawStream::PER_THREAD_DEFAULT,
            "the per-thread default stream cannot be borrowed",
        )?;
        // SAFETY: the caller keeps the stream alive.
        unsafe { self.wrap_stream(raw, None) }
    }

    /// # Safety
    /// `raw` must outlive the result.
    unsafe fn wrap_stream(&self, raw: RawStream, owned: Option<Owned>) -> Result<Stream> {
        // SAFETY: passed on to the caller.
        let id = StreamId(unsafe { self.backend().stream_id(raw) }?);
        Ok(Stream(Arc::new(Inner { device: self.clone(), raw, id, owned })))
    }
}

impl Stream {
    /// The device that runs its work.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its identity, the same for every borrow of one stream.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// The driver's handle, for launching kernels.
    pub fn as_raw(&self) -> RawStream {
        self.0.raw
    }

    /// Whether the last clone destroys the stream.
    pub fn is_owned(&self) -> bool {
        self.0.owned.is_some()
    }

    /// Whether all queued work has finished. Never waits.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend().stream_is_idle(self.as_raw()) }
    }

    /// Waits until all queued work has finished.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend().synchronize_stream(self.as_raw()) }
    }

    /// A new event, recorded at the present end of the stream.
    pub fn record_event(&self) -> Result<Event> {
        let event = self.device().new_event()?;
        event.record(self)?;
        Ok(event)
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        require(
            self.device().shares_driver_with(event.device()),
            "the event and the stream differ in driver",
        )?;
        // SAFETY: both handles are borrowed from their owners, and are of one driver.
        unsafe { self.device().backend().wait_on_stream(self.as_raw(), event.as_raw()) }
    }

    /// Makes later work on this stream wait for what `other` has queued so far.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        if self.device() == other.device() && self.id() == other.id() {
            return Ok(());
        }
        self.wait_event(&other.record_event()?)
    }
}
