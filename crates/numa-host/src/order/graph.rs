//! A graph's reference to a buffer that it copies.

use std::sync::Arc;
use std::time::Duration;

use gpu_sys::sync::Access;
use gpu_sys::{Attachment, CaptureId, Device, Event, OpenCapture, Stream, StreamId};

use super::{BorrowKind, Usage};
use crate::Result;

/// Two launches that share two buffers may each wait for the other, so that wait must end.
const MAX_LAUNCH_WAIT: Duration = Duration::from_secs(1);

pub(super) struct GraphUse {
    id: CaptureId,
    pub device: Device,
    pub access: Access,
    /// Other code launches it, at times that cannot be known.
    pub is_foreign: bool,
    /// Its last captured write and the reads since. The capture's other streams may have to follow them.
    uses: Vec<(Access, StreamId, Tail)>,
}

/// The end of a captured use. Only its own capture can wait for it.
pub(super) enum Tail {
    Event(Event),
    /// The use was declared ahead of its work, and runs to the stream's end.
    #[cfg(feature = "cuda")]
    Open(Stream),
}

/// The graph drops this once it is destroyed and its launches have finished.
struct GraphRef {
    usage: Arc<Usage>,
    id: CaptureId,
    device: Device,
}

/// Makes the graph of `capture` keep the buffer.
pub(super) fn keep_alive(
    usage: &Arc<Usage>,
    capture: &OpenCapture,
    device: &Device,
    access: Access,
) -> Result<()> {
    let (id, mut state) = (capture.id(), usage.state());
    if let Some(known) = state.graphs.iter_mut().find(|graph| graph.id == id) {
        known.access = known.access.max(access);
        return Ok(());
    }
    capture.attach(Arc::new(GraphRef { usage: usage.clone(), id, device: device.clone() }))?;
    state.graphs.push(GraphUse {
        id,
        device: device.clone(),
        access,
        is_foreign: capture.is_foreign(),
        uses: Vec::new(),
    });
    Ok(())
}

/// Makes `stream` follow the conflicting uses in its own capture.
pub(super) fn order(usage: &Usage, id: CaptureId, stream: &Stream, access: Access) -> Result<()> {
    let state = usage.state();
    let uses = state.graphs.iter().filter(|graph| graph.id == id).flat_map(|graph| &graph.uses);
    for (earlier, on, tail) in uses {
        match tail {
            _ if *on == stream.id() || !earlier.conflicts_with(access) => {}
            Tail::Event(event) => stream.wait_event(event)?,
            #[cfg(feature = "cuda")]
            Tail::Open(other) => stream.wait_stream(other)?,
        }
    }
    Ok(())
}

/// Notes a captured use that has been [ordered](order).
pub(super) fn note(usage: &Usage, id: CaptureId, stream: &Stream, access: Access, tail: Tail) {
    if let Some(graph) = usage.state().graphs.iter_mut().find(|graph| graph.id == id) {
        graph.uses.retain(|&(earlier, on, _)| {
            access == Access::Read && (earlier, on) != (access, stream.id())
        });
        graph.uses.push((access, stream.id(), tail));
    }
}

impl GraphRef {
    fn access(&self, graphs: &[GraphUse]) -> Access {
        graphs.iter().find(|graph| graph.id == self.id).map_or(Access::Write, |graph| graph.access)
    }
}

impl Attachment for GraphRef {
    fn before_launch(&self, stream: &Stream) -> gpu_sys::Result<()> {
        let access = self.access(&self.usage.state().graphs);
        let Some(mut state) = self.usage.try_between_launches(access, MAX_LAUNCH_WAIT) else {
            let reason = "another thread is launching a graph that copies the same pinned buffer";
            return Err(gpu_sys::Error::launch_refused(reason));
        };
        if state.recording.is_some_and(|on| on != stream.id()) {
            let reason = "`record_use` is queueing work on a pinned buffer that it copies";
            return Err(gpu_sys::Error::launch_refused(reason));
        }
        if state.host.iter().any(|host| host.conflicts_with(access)) {
            let reason = "the host is using a pinned buffer that it copies; drop that guard first";
            return Err(gpu_sys::Error::launch_refused(reason));
        }
        let ordered = state.order(stream, access, BorrowKind::Graph);
        ordered.map_err(gpu_sys::Error::launch_refused_by)?;
        state.launching.push(access);
        Ok(())
    }

    fn after_launch(&self, stream: &Stream, was_queued: bool) {
        let mut state = self.usage.state();
        // They are one writer or only readers, so it does not matter which is counted off.
        state.launching.pop();
        if was_queued {
            let access = self.access(&state.graphs);
            state.note_queued(stream, access);
        }
    }
}

impl Drop for GraphRef {
    fn drop(&mut self) {
        if !self.device.origin().is_forked() {
            self.usage.state().graphs.retain(|graph| graph.id != self.id);
        }
    }
}
