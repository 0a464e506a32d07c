//! Captured graphs, and launching them.

use std::sync::Arc;

use crate::backend::{Handle, RawExec, RawGraph};
use crate::device::{Owned, Retained};
use crate::error::require;
use crate::{Deferred, Device, Event, Mark, Result, Stream};

/// The work that a [capture](Stream::begin_capture) recorded.
#[derive(Debug)]
pub struct Graph {
    raw: RawGraph,
    owned: Owned,
    kept: Option<Arc<Retained>>,
}

/// A graph that is ready to launch. It may outlive the [`Graph`].
///
/// Dropping it in flight is safe and does not wait: what the graph keeps alive is
/// [deferred](Device::defer) until the last launch has finished.
#[derive(Debug)]
pub struct GraphExec {
    raw: RawExec,
    owned: Owned,
    kept: Option<Arc<Retained>>,
    /// The driver orders each launch after the one before, so the last covers them all.
    last_stream: Option<Stream>,
}

struct InFlight {
    _kept: Arc<Retained>,
    /// The last launch's stream, until an event follows that launch. `None` if it may not be kept.
    stream: Option<Stream>,
    end: Option<Event>,
}

impl Graph {
    /// Ends the capture that began on `stream`.
    pub(crate) fn from_capture(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        // SAFETY: the stream is borrowed from its owner.
        let raw = unsafe { device.strict_backend()?.end_capture(stream.handle()?) }?;
        Ok(Self { raw, owned: Owned::new(device, Handle::Graph(raw), None), kept: None })
    }

    pub(crate) fn keeping(self, kept: Option<Retained>) -> Self {
        Self { kept: kept.map(Arc::new), ..self }
    }

    /// Makes an executable of it.
    pub fn instantiate(&self) -> Result<GraphExec> {
        let device = self.owned.device();
        // SAFETY: `self` owns the handle. The backend lets one thread at a time use a graph.
        let raw = unsafe { device.backend()?.instantiate(self.raw) }?;
        let owned = Owned::new(device, Handle::GraphExec(raw), None);
        Ok(GraphExec { raw, owned, kept: self.kept.clone(), last_stream: None })
    }
}

impl GraphExec {
    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.owned.device()
    }

    /// The driver's `CUgraphExec`. This crate does not know of launches made with it.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.raw as usize)
    }

    /// Queues the graph's work on `stream`, and after any earlier launch of this executable.
    /// That keeps a clone of the stream until its next launch or its drop.
    ///
    /// # Safety
    /// The recorded work must meet the conditions on [`Stream`] as if it were queued now.
    #[inline]
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let device = self.owned.device();
        require(stream.device() == device, "the graph and the stream differ in device")?;
        device.check_ordered()?;
        // No hold is kept once a capture is announced, or busy launchers would keep it from beginning.
        let no_capture_begins =
            Some(device.capture_gate().hold()).filter(|_| !device.has_open_capture());
        let is_beside_capture = no_capture_begins.is_none();
        if is_beside_capture {
            stream.refuse_capture()?;
        }
        let (backend, raw) = (device.strict_backend()?, stream.handle()?);
        // SAFETY: both handles are borrowed from their owners, and the rest is the caller's.
        let launch = || unsafe {
            match is_beside_capture {
                true => backend.launch_beside_capture(self.raw, raw),
                false => backend.launch(self.raw, raw),
            }
        };
        let Some(kept) = &self.kept else { return launch() };
        if kept.has_launch_hooks() { kept.around_launch(stream, launch) } else { launch() }?;
        if self.last_stream.as_ref().is_none_or(|last| last.id() != stream.id()) {
            self.last_stream = Some(stream.clone());
        }
        Ok(())
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        if let (Some(kept), Some(stream)) = (self.kept.take(), self.last_stream.take()) {
            self.device().defer_untried(InFlight { _kept: kept, stream: Some(stream), end: None });
        }
        // A program that only replaces graphs would otherwise pile up the earlier ones.
        self.device().poll_deferred();
        self.device().drop_unretained();
    }
}

impl Deferred for InFlight {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        if after_synchronize {
            return true;
        }
        if let Some(end) = &self.end {
            return end.is_done() == Ok(true);
        }
        let Some(stream) = self.stream.take() else { return false };
        // A stream that may not be kept cannot be marked later.
        let mark = if stream.may_be_kept() { Stream::mark_in_passing } else { Stream::mark };
        match mark(&stream) {
            Ok(Mark::Finished) => return true,
            Ok(Mark::Pending(end)) => self.end = Some(end),
            Ok(Mark::Unknown) | Err(_) => self.stream = stream.may_be_kept().then_some(stream),
        }
        false
    }

    fn needs_synchronize(&self) -> bool {
        self.end.is_none() && self.stream.is_none()
    }
}
