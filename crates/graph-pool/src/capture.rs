//! A capture that this crate begins and ends.

use device_cache::graphs::Route;
use device_cache::{Buffer, Instance};

use crate::{CaptureMode, Graph, GraphPool, Result};

/// An open capture. Dropping it, on an early return or a panic too, discards the capture and leaves
/// its streams and its pool usable.
#[derive(Debug)]
#[must_use = "dropping it discards the capture"]
pub struct Capture {
    /// Dropped first: the route protects the capture until that has ended.
    capture: gpu_sys::Capture,
    route: Route,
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
        let route = self.0.open_route(instance)?;
        let capture = instance.stream().begin_capture(mode)?;
        route.capture()?;
        Ok(Capture { capture, route, pool: self.clone() })
    }
}

impl Capture {
    /// Makes the graph keep an earlier buffer that its work uses by the bare pointer, and orders
    /// each launch with that buffer's streams.
    ///
    /// Safe fills and copies, typed buffers and [`Buffer::record_use`] do this by themselves.
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        self.route.keep(buffer)
    }

    /// Keeps `value` until the graph is dropped and its last launch has finished. It orders nothing.
    ///
    /// The value is dropped on whichever thread next drops a graph, ends a capture, synchronises the
    /// device, trims, or waits for memory. That is never while a capture is open.
    pub fn retain(&self, value: impl Send + 'static) -> Result<()> {
        Ok(self.capture.as_open().retain(value)?)
    }

    /// Ends the capture. After an error, it is discarded as by a drop.
    pub fn finish(self) -> Result<Graph> {
        let Self { capture, route, pool } = self;
        let exec = route.close_with(|| capture.end())?.instantiate()?;
        Ok(Graph::new(exec, &pool))
    }
}
