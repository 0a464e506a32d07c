//! Streams: owned, borrowed, and known by their id alone.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::ThreadId;

use crate::backend::{Contexts, Handle};
use crate::device::Owned;
use crate::error::require;
use crate::{Device, Error, ErrorKind, Event, RawStream, Result};

/// Tells a driver's streams apart. Unlike a handle, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub(crate) u64);

/// Tells a driver's streams apart during a capture, when the driver gives no [`StreamId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamTag(u64);

impl StreamId {
    /// One that the driver will never give.
    fn made_up() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A queue of GPU work. The last clone destroys an owned stream, and queued work still runs.
///
/// # Streams out of reach
/// A [foreign](Device::foreign_stream) stream cannot be named to the driver, and neither can a
/// thread's [default stream](Device::per_thread_stream) from another thread. Nothing can be queued
/// on such a stream. An event recorded on it, or a wait for it, covers the whole device instead,
/// as [`Device::record_event`] does.
///
/// # Queueing work on memory
/// The methods that take a [`DevicePtr`](crate::DevicePtr) are `unsafe`. Their caller must see that
/// - each range lies in one allocation or in adjacent mappings, which the caller may use;
/// - it is not freed, unmapped or reused before the work is ordered ahead of that;
/// - other work on the same bytes is ordered before or after, unless both only read.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    raw: RawStream,
    id: StreamId,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Owned(#[allow(dead_code, reason = "it is there to be dropped")] Owned),
    /// With whatever keeps it alive.
    Borrowed(Option<Box<dyn Any + Send + Sync>>),
    /// With whether an `unsafe` call has answered for the work that other code gives it.
    OfThread(ThreadId, bool),
    Foreign,
}

impl Device {
    /// Creates a stream that does not synchronise with the default stream.
    pub fn new_stream(&self) -> Result<Stream> {
        let raw = self.backend()?.create_stream()?;
        // SAFETY: the stream will own the handle.
        unsafe { self.wrap_stream(raw, Kind::Owned(Owned::new(self, Handle::Stream(raw), None))) }
    }

    /// The legacy default stream.
    pub fn default_stream(&self) -> Result<Stream> {
        // SAFETY: the default stream lives as long as the context, which is never released.
        unsafe { self.borrow_stream(RawStream::DEFAULT) }
    }

    /// The calling thread's default stream. It is out of reach from other threads.
    ///
    /// Any code can queue work on it, whose memory no graph would keep. So it joins no capture, and a graph
    /// pool does not capture it. For that, [borrow](Self::borrow_stream) its handle.
    pub fn per_thread_stream(&self) -> Result<Stream> {
        let kind = Kind::OfThread(std::thread::current().id(), false);
        // SAFETY: this handle is valid on every thread.
        unsafe { self.wrap_stream(RawStream::PER_THREAD_DEFAULT, kind) }
    }

    /// Uses a stream that other code owns, and never destroys it.
    ///
    /// A stream of another context is refused. The driver does not identify one under capture, so
    /// that gets an [id](Stream::id) of its own, and counts as another stream than other borrows do.
    ///
    /// # Safety
    /// `raw` must be a live stream of this driver until the result and all its clones are dropped.
    ///
    /// Other code must not begin or end a capture of it while another thread is in a call of this crate or of
    /// those on top. Memory that other code's work names in a capture must outlive the graph's launches.
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Stream> {
        // SAFETY: the caller keeps the stream alive.
        unsafe { self.wrap_stream(raw, Kind::Borrowed(None)) }
    }

    /// As [`borrow_stream`](Self::borrow_stream), and keeps `owner` for as long as it is needed.
    ///
    /// # Safety
    /// As for that, but `raw` need only be live until `owner` is dropped.
    pub unsafe fn borrow_stream_from(
        &self,
        raw: RawStream,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        // SAFETY: the stream holds the owner.
        unsafe { self.wrap_stream(raw, Kind::Borrowed(Some(Box::new(owner)))) }
    }

    /// As [`borrow_stream`](Self::borrow_stream), and also takes a stream of a green context or of one
    /// from `cuCtxCreate` on this device. Waits for the whole device then cover that context too.
    ///
    /// # Safety
    /// `raw` must be live until `owner` is dropped or, with none, the result and all its clones. Its
    /// context must not be destroyed during another thread's call on this device.
    pub unsafe fn borrow_stream_of_any_context(
        &self,
        raw: RawStream,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Stream> {
        // SAFETY: passed on to the caller.
        unsafe { self.wrap_stream_of(Contexts::Any, raw, Kind::Borrowed(owner)) }
    }

    /// A stream that other code may destroy at any time. Its handle is used only in this call.
    /// One under capture is refused.
    ///
    /// # Safety
    /// `raw` must be a live stream of this driver during the call.
    pub unsafe fn foreign_stream(&self, raw: RawStream) -> Result<Stream> {
        let kind = if raw.is_legacy_default() { Kind::Borrowed(None) } else { Kind::Foreign };
        // SAFETY: a foreign stream's handle is never used again.
        unsafe { self.wrap_stream(raw, kind) }
    }

    /// # Safety
    /// `raw` must be live for as long as `kind` lets it be used.
    unsafe fn wrap_stream(&self, raw: RawStream, kind: Kind) -> Result<Stream> {
        // SAFETY: passed on to the caller.
        unsafe { self.wrap_stream_of(Contexts::Primary, raw, kind) }
    }

    /// # Safety
    /// As for `wrap_stream`.
    unsafe fn wrap_stream_of(
        &self,
        contexts: Contexts,
        raw: RawStream,
        kind: Kind,
    ) -> Result<Stream> {
        let raw = if raw.is_legacy_default() { RawStream::DEFAULT } else { raw };
        let kind = match kind {
            Kind::OfThread(..) => kind,
            _ if raw.is_per_thread() => Kind::OfThread(std::thread::current().id(), true),
            _ => kind,
        };
        // SAFETY: passed on to the caller.
        let id = match unsafe { self.backend()?.stream_id(raw, contexts) }? {
            Some(id) => StreamId(id),
            None if matches!(kind, Kind::Foreign) => {
                let message = "a foreign stream cannot be used during its capture: borrow it";
                return Err(Error::new(ErrorKind::Capturing, message));
            }
            None => StreamId::made_up(),
        };
        Ok(Stream(Arc::new(Inner { device: self.clone(), raw, id, kind })))
    }
}

impl Stream {
    /// The device that runs its work.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its identity, the same for every borrow of one stream.
    #[inline]
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// An identity that is the same for every borrow of the stream, also one made during a capture.
    ///
    /// It is kept in the stream's L2 access policy window, which stays off. So it is `None` while
    /// other code has set such a window, and changes once that is reset.
    pub fn tag(&self) -> Result<Option<StreamTag>> {
        // SAFETY: `self` keeps the stream alive.
        Ok(unsafe { self.device().backend()?.stream_tag(self.handle()?) }?.map(StreamTag))
    }

    /// A [foreign](Device::foreign_stream) stream with this one's handle and an id of its own. It can
    /// be made during a capture too.
    pub fn stand_in(&self) -> Stream {
        let (device, raw) = (self.device().clone(), self.0.raw);
        Stream(Arc::new(Inner { device, raw, id: StreamId::made_up(), kind: Kind::Foreign }))
    }

    /// The driver's handle, for launching kernels. It is valid while the stream is in reach.
    pub fn as_raw(&self) -> RawStream {
        self.0.raw
    }

    /// Whether the last clone destroys the stream.
    pub fn is_owned(&self) -> bool {
        matches!(self.0.kind, Kind::Owned(_))
    }

    /// Whether a clone may be kept for any time. It may not if the stream came from
    /// [`borrow_stream`](Device::borrow_stream), whose caller must know when the last one has gone.
    pub fn may_be_kept(&self) -> bool {
        !matches!(self.0.kind, Kind::Borrowed(None)) || self.0.raw.is_legacy_default()
    }

    /// An error if safe code of other crates can queue work on it, so that no safe graph can be made of it.
    pub fn check_capturable(&self) -> Result<()> {
        let message = "a graph would not keep what other code queues on the per-thread default stream: \
                       adopt or borrow that stream";
        match self.0.kind {
            Kind::OfThread(_, false) => Err(Error::new(ErrorKind::NotSupported, message)),
            _ => Ok(()),
        }
    }

    /// Whether the calling thread can queue work on it.
    #[inline]
    pub fn is_in_reach(&self) -> bool {
        match self.0.kind {
            Kind::Owned(_) | Kind::Borrowed(_) => true,
            Kind::OfThread(thread, _) => thread == std::thread::current().id(),
            Kind::Foreign => false,
        }
    }

    /// Whether it is in reach and all queued work has finished. Never waits.
    pub fn is_idle(&self) -> Result<bool> {
        self.device().check_ordered()?;
        let Ok(raw) = self.handle() else { return Ok(false) };
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend()?.stream_is_idle(raw) }
    }

    /// Waits until all queued work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let Ok(raw) = self.handle() else { return self.device().wait_until_idle() };
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device().backend()?.synchronize_stream(raw) }?;
        self.device().check_ordered()
    }

    /// A new event, recorded at the present end of the stream.
    pub fn record_event(&self) -> Result<Event> {
        let event = self.device().new_event()?;
        event.record(self)?;
        Ok(event)
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let same_driver = self.device().shares_driver_with(event.device());
        require(same_driver, "the event and the stream differ in driver")?;
        let (backend, raw) = (self.device().strict_backend()?, self.handle()?);
        if event.is_captured() && !self.is_capturing()? {
            self.check_capturable()?;
            // SAFETY: both handles are borrowed from their owners, and are of one driver.
            return unsafe { backend.join_capture(raw, event.as_raw()) };
        }
        // SAFETY: as above.
        unsafe { backend.wait_on_stream(raw, event.as_raw()) }
    }

    /// Whether both name one stream of one device.
    #[inline]
    pub fn is_same_as(&self, other: &Stream) -> bool {
        self.id() == other.id() && self.device() == other.device()
    }

    /// Makes later work on this stream wait for what `other` has queued so far.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        if self.is_same_as(other) {
            return Ok(());
        }
        self.wait_event(&other.record_event()?)
    }

    /// The handle, if it may be passed to the driver on this thread.
    #[inline]
    pub(crate) fn handle(&self) -> Result<RawStream> {
        let message = "the stream is foreign, or another thread's default stream";
        self.is_in_reach()
            .then_some(self.0.raw)
            .ok_or_else(|| Error::new(ErrorKind::NotSupported, message))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // The owner's drop would call the driver.
        if let Kind::Borrowed(owner) = &mut self.kind
            && !self.device.origin().is_usable()
        {
            std::mem::forget(owner.take());
        }
    }
}
