//! Finding the route that a capture belongs to, from any of its streams.
//!
//! A route is opened on the stream where a capture begins, its *origin*. Other streams join the
//! capture unseen, and have only its id in common with that one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{CaptureId, ErrorKind, Result, Stream, StreamId};

/// The open routes, each to a target `T`.
pub(crate) struct Routes<T> {
    count: AtomicUsize,
    /// The latest is last, and is asked first.
    open: Mutex<rank::Routes, Vec<Arc<OpenRoute<T>>>>,
}

pub(crate) struct OpenRoute<T> {
    pub target: T,
    origin: Mutex<rank::Route, Origin>,
}

struct Origin {
    /// `None` for a route of no capture, and once it is closed, since the stream may then be destroyed.
    stream: Option<Stream>,
    /// The capture that the stream was last seen in.
    capture: Option<CaptureId>,
}

/// How many captures a route may serve, one after another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Serves {
    One,
    Many,
}

/// The ways in which a route can belong to a stream's capture.
#[derive(Clone, Copy)]
enum Test {
    /// The stream is its origin. This comes first, since one capture can have several routes.
    IsOrigin,
    /// Its origin has been seen in that capture.
    WasSeenInCapture,
    /// The driver says that its origin is in that capture.
    IsInCaptureNow,
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { count: AtomicUsize::new(0), open: Mutex::default() }
    }
}

impl<T> Routes<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count.load(Ordering::Acquire) == 0
    }

    pub fn all(&self) -> Vec<Arc<OpenRoute<T>>> {
        self.open.lock().clone()
    }

    pub fn any(&self, is_wanted: impl Fn(&T) -> bool) -> bool {
        self.open.lock().iter().any(|route| is_wanted(&route.target))
    }

    /// Opens a route, unless an open one `clashes` with it. It then gives the target back.
    pub fn open(
        &self,
        target: T,
        origin: Option<Stream>,
        clashes: impl Fn(&OpenRoute<T>) -> bool,
    ) -> Result<Arc<OpenRoute<T>>, T> {
        let mut open = self.open.lock();
        if open.iter().any(|route| clashes(route)) {
            return Err(target);
        }
        let origin = Mutex::new(Origin { stream: origin, capture: None });
        let route = Arc::new(OpenRoute { target, origin });
        open.push(route.clone());
        self.count.store(open.len(), Ordering::Release);
        Ok(route)
    }

    /// Closes the latest route whose target is `chosen`. The inner result is its origin.
    pub fn close(&self, chosen: impl Fn(&T) -> bool) -> Option<Option<Stream>> {
        let mut open = self.open.lock();
        let index = open.iter().rposition(|route| chosen(&route.target))?;
        let route = open.remove(index);
        self.count.store(open.len(), Ordering::Release);
        drop(open);
        let origin = route.origin.lock().stream.take();
        Some(origin)
    }
}

impl<T> OpenRoute<T> {
    pub fn origin_id(&self) -> Option<StreamId> {
        self.origin.lock().stream.as_ref().map(Stream::id)
    }
}

/// The one of the `open` routes that serves `capture`, which `stream` belongs to.
///
/// Asking the driver about a stream can crash it if another thread is ending that stream's capture.
/// So origins are asked last, and not at all if they have had the one capture that they serve.
pub(crate) fn route_of<'a, T>(
    open: &'a [Arc<OpenRoute<T>>],
    (stream, capture): (&Stream, CaptureId),
    serves: Serves,
) -> Result<Option<&'a Arc<OpenRoute<T>>>> {
    for test in [Test::IsOrigin, Test::WasSeenInCapture, Test::IsInCaptureNow] {
        for route in open.iter().rev() {
            let mut origin = route.origin.lock();
            let Some(own) = &origin.stream else { continue };
            let is_match = match test {
                Test::IsOrigin => own.as_raw() == stream.as_raw() && own.is_in_reach(),
                Test::WasSeenInCapture => origin.capture == Some(capture),
                Test::IsInCaptureNow if serves == Serves::One && origin.capture.is_some() => false,
                Test::IsInCaptureNow => match own.capture_id() {
                    Err(error) if error.kind() == ErrorKind::CaptureBroken => false,
                    found => found? == Some(capture),
                },
            };
            if is_match {
                origin.capture = Some(capture);
                return Ok(Some(route));
            }
        }
    }
    Ok(None)
}
