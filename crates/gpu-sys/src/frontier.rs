//! Asking a capture which of its nodes a stream's next work will follow.

use rustc_hash::FxHashSet;

use crate::backend::RawNode;
use crate::{CaptureId, Result, Stream};

/// The last nodes of a captured stream at one moment. They follow all work that it had been given.
#[derive(Clone, Debug)]
pub struct Frontier {
    capture: CaptureId,
    nodes: Vec<RawNode>,
}

/// The nodes of one capture that a stream is known to follow.
#[derive(Debug, Default)]
pub struct Ancestors {
    capture: Option<CaptureId>,
    nodes: FxHashSet<RawNode>,
}

impl Stream {
    /// `None` if it is not being captured, or ends with an edge that does not wait for completion.
    ///
    /// # Safety
    /// No other thread may give it work or end its capture meanwhile, since the driver lends the list.
    pub unsafe fn frontier(&self) -> Result<Option<Frontier>> {
        let Ok(raw) = self.handle() else { return Ok(None) };
        // SAFETY: `self` keeps the stream alive, and the rest is passed on to the caller.
        let found = unsafe { self.device().strict_backend()?.capture_frontier(raw) }?;
        Ok(found.map(|(id, nodes)| Frontier { capture: CaptureId(id), nodes }))
    }
}

impl Frontier {
    /// The capture that it is of.
    pub fn capture(&self) -> CaptureId {
        self.capture
    }
}

impl Ancestors {
    /// Adds what `stream` has come to follow since the last call. Each node is visited once.
    ///
    /// # Safety
    /// As for [`Stream::frontier`].
    pub unsafe fn update(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        let Some(Frontier { capture, mut nodes }) = unsafe { stream.frontier() }? else {
            return Ok(());
        };
        if self.capture.replace(capture) != Some(capture) {
            self.nodes.clear();
        }
        let backend = stream.device().strict_backend()?;
        while let Some(node) = nodes.pop() {
            if self.nodes.insert(node) {
                // SAFETY: the capture is still open, so its graph has the node.
                nodes.extend(unsafe { backend.node_dependencies(node) }?);
            }
        }
        Ok(())
    }

    /// Whether the stream followed all of `frontier` at the last update.
    pub fn include(&self, frontier: &Frontier) -> bool {
        self.capture == Some(frontier.capture)
            && frontier.nodes.iter().all(|node| self.nodes.contains(node))
    }
}
