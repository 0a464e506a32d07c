//! Asking a capture which of its nodes a stream's next work will follow.

use rustc_hash::FxHashSet;

use crate::backend::RawNode;
use crate::{CaptureId, Device, Event, Result, Stream};

/// The last nodes of a captured stream at one moment. They follow all work that it had been given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontier {
    capture: CaptureId,
    nodes: Vec<RawNode>,
}

/// Reads the frontiers of one capture's streams, also while other threads give them work.
///
/// The driver only lends a stream's list of last nodes, until that stream's next work. So the probe
/// makes a stream of its own wait for the other, and reads that one's list. It adds nothing to the graph.
#[derive(Debug)]
pub struct FrontierProbe {
    capture: CaptureId,
    stream: Stream,
    event: Event,
    has_joined: bool,
}

/// The nodes of one capture that a stream is known to follow.
#[derive(Debug, Default)]
pub struct Ancestors {
    nodes: FxHashSet<RawNode>,
}

impl FrontierProbe {
    /// A probe for `capture`, which is open on `device`.
    pub fn new(device: &Device, capture: CaptureId) -> Result<Self> {
        let (stream, event) = (device.new_stream()?, device.new_event()?);
        Ok(Self { capture, stream, event, has_joined: false })
    }

    /// `None` if `stream` is not in the capture, or ends with an edge that does not wait for completion.
    ///
    /// # Safety
    /// The capture must not end during the call.
    pub unsafe fn read(&mut self, stream: &Stream) -> Result<Option<Frontier>> {
        // Waiting for a stream outside the capture would break it.
        if !stream.is_in_reach() || stream.capture_id() != Ok(Some(self.capture)) {
            return Ok(None);
        }
        let (backend, own) = (self.stream.device().strict_backend()?, self.stream.handle()?);
        if self.has_joined {
            // SAFETY: `self` owns the stream.
            unsafe { backend.clear_capture_frontier(own) }?;
        }
        self.event.record(stream)?;
        self.stream.wait_event(&self.event)?;
        self.has_joined = true;
        // SAFETY: only this call uses the stream, and the caller keeps its capture open.
        let found = unsafe { backend.capture_frontier(own) }?.filter(|it| it.0 == self.capture.0);
        Ok(found.map(|(_, nodes)| Frontier { capture: self.capture, nodes }))
    }
}

impl Ancestors {
    /// Adds a frontier that the stream has had.
    pub fn add(&mut self, frontier: &Frontier) {
        self.nodes.extend(&frontier.nodes);
    }

    /// As [`add`](Self::add), with all that the graph's edges put before it. Each node is visited once.
    ///
    /// # Safety
    /// The capture must be open on `device`, and no other thread may give it work meanwhile: the
    /// driver does not lock a graph.
    pub unsafe fn add_with_edges(&mut self, device: &Device, frontier: &Frontier) -> Result<()> {
        let (backend, mut nodes) = (device.strict_backend()?, frontier.nodes.clone());
        while let Some(node) = nodes.pop() {
            if self.nodes.insert(node) {
                // SAFETY: the capture is still open, so its graph has the node.
                nodes.extend(unsafe { backend.node_dependencies(node) }?);
            }
        }
        Ok(())
    }

    /// Whether the stream is known to follow all of `frontier`, which is of the same capture.
    pub fn include(&self, frontier: &Frontier) -> bool {
        frontier.nodes.iter().all(|node| self.nodes.contains(node))
    }
}
