//! What keeps a buffer alive after its owner's drop, and which launches must know of its streams.

use std::any::Any;
use std::sync::{Arc, Weak};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Access, Accesses, SyncPoint};
use gpu_sys::{Attachment, CaptureId, OpenCapture, RawStream, Stream, StreamId};

use super::device::DeviceCaptures;
use super::routing::LaunchWatch;
use crate::error::{CaptureError, Result};

/// Shared by a buffer and whatever else may use its memory. The last of them frees that.
pub struct KeepAlive(Mutex<rank::KeepAlive, State>);

#[derive(Default)]
struct State {
    /// The `Buffer`, once its owner has dropped it.
    dropped: Option<Box<dyn Any + Send>>,
    /// Where it is used outside graphs.
    streams: Vec<Stream>,
    watches: Vec<Weak<dyn LaunchWatch>>,
    captures: Vec<Captured>,
    is_asleep: bool,
    /// Set if nothing ever writes the buffer, so that launches need no order with its streams.
    is_frozen: bool,
}

struct Captured {
    capture: CaptureId,
    /// `None` for the capture that allocated it, which does not keep it.
    graph_ref: Option<Weak<GraphRef>>,
    accesses: Accesses<Accessor>,
}

/// A stream of a capture that touches a buffer.
pub(crate) struct Accessor {
    pub handle: RawStream,
    /// `None` if it may be destroyed after the access, so that nothing can wait for it.
    pub stream: Option<Stream>,
}

/// Who had a buffer at the moment when it was put to sleep.
pub(crate) struct Keepers {
    pub has_owner: bool,
    /// Whether other code launches one of its graphs, which therefore cannot be barred.
    pub has_unseen_graph: bool,
}

/// One graph's count of a buffer.
pub struct GraphRef {
    _keep_alive: Arc<KeepAlive>,
    _watch: Option<Arc<dyn LaunchWatch>>,
    is_launched_unseen: bool,
}

impl KeepAlive {
    pub(crate) fn new(own: &Stream) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { streams: vec![own.clone()], ..State::default() })))
    }

    /// For a new block of a graph pool, on the stream `own`.
    pub fn in_pool(
        own: &Stream,
        watch: &Arc<dyn LaunchWatch>,
        born_in: Option<CaptureId>,
    ) -> Arc<Self> {
        let mut state = State { streams: vec![own.clone()], ..State::default() };
        state.add_watch(watch);
        // The memory's last owner in the capture counts as a writer on the buffer's own stream.
        let accesses = Accesses::written_by(own.into());
        state.captures.extend(born_in.map(|capture| Captured {
            capture,
            graph_ref: None,
            accesses,
        }));
        Arc::new(Self(Mutex::new(state)))
    }

    pub(crate) fn freeze(&self) {
        self.0.lock().is_frozen = true;
    }

    /// Takes over a buffer that its owner drops.
    pub(crate) fn receive(self: Arc<Self>, buffer: Box<dyn Any + Send>) {
        self.0.lock().dropped = Some(buffer);
    }

    pub(crate) fn take_dropped(&self) -> Option<Box<dyn Any + Send>> {
        let mut state = self.0.lock();
        if state.is_asleep { None } else { state.dropped.take() }
    }

    /// Shows the buffer, if its owner has dropped it.
    pub(crate) fn with_dropped<T>(&self, look: impl FnOnce(&dyn Any) -> T) -> Option<T> {
        self.0.lock().dropped.as_deref().map(|buffer| look(buffer))
    }

    /// Keeps graphs from being launched on the buffer and a layout from reviving it, or lets them again.
    pub(crate) fn set_asleep(&self, is_asleep: bool) -> Keepers {
        let mut state = self.0.lock();
        state.is_asleep = is_asleep;
        state.watches().for_each(|watch| watch.bar_launches(is_asleep));
        let graphs = state.captures.iter().filter_map(|it| it.graph_ref.as_ref()?.upgrade());
        let (graphs, has_owner) = (Vec::from_iter(graphs), state.dropped.is_none());
        drop(state);
        Keepers { has_owner, has_unseen_graph: graphs.iter().any(|it| it.is_launched_unseen) }
    }

    /// Notes that the buffer is used on `stream` outside graphs.
    pub(crate) fn add_stream(&self, stream: &Stream) {
        let mut state = self.0.lock();
        if state.streams.iter().all(|known| known.id() != stream.id()) {
            state.streams.push(stream.clone());
            state.watches().for_each(|watch| watch.watch(stream));
        }
    }

    /// Notes that `stream`, which is not the buffer's own, is done with it after `last_work`.
    pub(crate) fn remove_stream(&self, stream: StreamId, last_work: &[SyncPoint]) {
        let mut state = self.0.lock();
        state.streams.retain(|known| known.id() != stream);
        for watch in state.watches() {
            watch.await_once(last_work);
            watch.unwatch(stream);
        }
    }

    /// Runs a copy between the host and the buffer, with no launch across streams coming between.
    pub(crate) fn with_host<T>(&self, copy: impl FnOnce() -> T) -> T {
        let mut locks: Vec<_> = self.0.lock().watches().map(|watch| watch.host_copies()).collect();
        locks.sort_by_key(Arc::as_ptr);
        locks.dedup_by_key(|lock| Arc::as_ptr(lock));
        let _held: Vec<_> = locks.iter().map(|lock| lock.read()).collect();
        copy()
    }

    /// Makes the graph of `capture` keep the buffer, unless it does already. If it has a pool, its
    /// first launch follows `earlier_work`.
    pub(crate) fn keep_for(
        self: &Arc<Self>,
        capture: &OpenCapture,
        earlier_work: &[SyncPoint],
    ) -> Result<()> {
        let session = DeviceCaptures::of(capture.stream().device()).session_of(capture)?;
        let mut state = self.0.lock();
        state.captures.retain(|it| it.graph_ref.as_ref().is_none_or(|it| it.strong_count() > 0));
        if state.captures.iter().any(|known| known.capture == capture.id()) {
            return Ok(());
        }
        let watch =
            session.as_ref().filter(|_| !state.is_frozen).map(|session| session.new_watch());
        if let Some(watch) = &watch {
            state.add_watch(watch);
            watch.await_once(earlier_work);
        }
        let is_launched_unseen = !session.as_ref().is_some_and(|it| it.sees_launches());
        let graph_ref =
            Arc::new(GraphRef { _keep_alive: self.clone(), _watch: watch, is_launched_unseen });
        state.captures.push(Captured {
            capture: capture.id(),
            graph_ref: Some(Arc::downgrade(&graph_ref)),
            accesses: Accesses::default(),
        });
        drop(state);
        match session {
            Some(session) => session.keep(graph_ref),
            None => capture.attach(graph_ref)?,
        }
        Ok(())
    }

    /// Orders the stream of `capture`, which is `by`, after the accesses in that capture which
    /// conflict with this one.
    pub(crate) fn order_access(
        &self,
        capture: &OpenCapture,
        by: Accessor,
        access: Access,
    ) -> Result<()> {
        let (mut state, later) = (self.0.lock(), capture.stream());
        let Some(captured) = state.captures.iter_mut().rfind(|it| it.capture == capture.id())
        else {
            return Ok(());
        };
        for earlier in captured.accesses.conflicts(Some(&by), access) {
            let earlier = earlier.stream.as_ref().ok_or(CaptureError::Unordered)?;
            DeviceCaptures::of(later.device()).wait_in(capture, later, earlier)?;
        }
        captured.accesses.note(by, access);
        Ok(())
    }
}

impl State {
    fn watches(&self) -> impl Iterator<Item = Arc<dyn LaunchWatch>> {
        self.watches.iter().filter_map(Weak::upgrade)
    }

    fn add_watch(&mut self, watch: &Arc<dyn LaunchWatch>) {
        self.watches.retain(|known| known.strong_count() > 0);
        self.watches.push(Arc::downgrade(watch));
        self.streams.iter().for_each(|stream| watch.watch(stream));
    }
}

impl From<&Stream> for Accessor {
    fn from(stream: &Stream) -> Self {
        Self { handle: stream.as_raw(), stream: Some(stream.clone()) }
    }
}

impl PartialEq for Accessor {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Attachment for GraphRef {
    fn watches_launches(&self) -> bool {
        false
    }
}

impl std::fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("KeepAlive")
    }
}

impl std::fmt::Debug for GraphRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("GraphRef")
    }
}
