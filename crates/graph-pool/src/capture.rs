//! A capture that this crate begins and ends.

use device_cache::{Buffer, Instance, Result, View};
use gpu_sys::CaptureMode;

use crate::graph::Graph;
use crate::memory::Launcher;
use crate::pool::GraphPool;
use crate::route::Route;

/// An open capture. Dropping it, on an early return or a panic too, discards the capture and leaves
/// its streams and its pool usable.
#[derive(Debug)]
#[must_use = "dropping it discards the capture"]
pub struct Capture {
    /// `None` once it has ended.
    open: Option<(gpu_sys::Capture, Route)>,
    pool: GraphPool,
}

impl GraphPool {
    /// Begins to capture the stream of `instance`, in [`CaptureMode::ThreadLocal`].
    ///
    /// Another stream joins by [waiting for](Instance::wait_for) it, and must be waited for before
    /// the end. A pool serves one capture at a time.
    pub fn capture(&self, instance: &Instance) -> Result<Capture> {
        self.capture_in_mode(instance, CaptureMode::default())
    }

    /// As [`capture`](Self::capture), in any mode.
    pub fn capture_in_mode(&self, instance: &Instance, mode: CaptureMode) -> Result<Capture> {
        let route = Route::open(self, instance, Launcher::Pool)?;
        let open = Some((instance.stream().begin_capture(mode)?, route));
        let capture = Capture { open, pool: self.clone() };
        capture.open().1.capture()?;
        Ok(capture)
    }
}

impl Capture {
    /// Makes the graph keep an earlier buffer that its work uses by the bare pointer, and orders
    /// each launch with that buffer's streams.
    ///
    /// Safe fills and copies, typed buffers and [`Buffer::record_use`] do this by themselves.
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        self.open().1.keep(buffer)
    }

    /// The same for a typed buffer, or a view of one, whose address is in a table that a kernel reads.
    pub fn keep_typed<'a, T>(&self, buffer: impl Into<View<'a, T>>) -> Result<()> {
        self.open().1.keep_typed(buffer.into())
    }

    /// Keeps `value` until the graph is dropped and its last launch has finished. It orders nothing.
    ///
    /// The value is dropped on whichever thread next drops a graph, ends a capture, synchronises the
    /// device, trims, or waits for memory. That is never while a capture is open.
    pub fn retain(&self, value: impl Send + 'static) -> Result<()> {
        Ok(self.open().0.as_open().retain(value)?)
    }

    /// Ends the capture. After an error, it is discarded as by a drop.
    pub fn finish(mut self) -> Result<Graph> {
        let (capture, route) = self.open.take().expect("it is open");
        let graph = route.end(capture);
        drop(route);
        Ok(Graph::new(graph?.instantiate()?, &self.pool))
    }

    fn open(&self) -> &(gpu_sys::Capture, Route) {
        self.open.as_ref().expect("it is open")
    }
}

impl Drop for Capture {
    /// Work that another thread has judged to be captured must not run because of a sudden end.
    fn drop(&mut self) {
        if let Some((capture, route)) = self.open.take() {
            drop(route.end(capture));
        }
    }
}
