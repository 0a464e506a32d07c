//! What is using a buffer: streams, graphs and the host.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_sys::lock::{Mutex, MutexGuard, rank};
use gpu_sys::sync::{Access, StreamTimelines, SyncPoint};
use gpu_sys::{CaptureId, Device, Stream, StreamId};

use super::graph::{self, GraphUse, Tail};
use super::wait_by_event;
use crate::{ErrorKind, Result};

/// Beyond this many uses, a new one first drops those that have finished.
const MAX_UNPOLLED: usize = 8;

/// How the caller holds the buffer, which tells what other threads cannot be doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BorrowKind {
    /// By `&mut`: no other use is about to be queued.
    Exclusive,
    /// By `&`: no write is.
    Shared,
    /// A graph, which borrows nothing.
    Graph,
}

impl BorrowKind {
    pub fn of(access: Access) -> Self {
        if access == Access::Write { Self::Exclusive } else { Self::Shared }
    }
}

/// The work that uses one buffer.
pub(crate) struct Usage(Mutex<rank::PinnedUses, UsageState>);

type UsageGuard<'a> = MutexGuard<'a, rank::PinnedUses, UsageState>;

pub(super) struct UsageState {
    timelines: Arc<StreamTimelines>,
    uses: Vec<(Access, End)>,
    /// Work on unnamed streams. It only delays reuse, since no stream can be made to wait for it.
    unnamed: Vec<SyncPoint>,
    pub graphs: Vec<GraphUse>,
    /// The accesses of the open host guards.
    pub host: Vec<Access>,
    /// Launches that have been allowed, and are not among the uses yet.
    pub launching: Vec<Access>,
    /// The stream on which the user's own code is now queueing a write.
    pub recording: Option<StreamId>,
}

/// Where a use ends on its stream.
enum End {
    /// The use was declared ahead of its work, and runs to the stream's end.
    Open(Stream),
    /// A [`Completion`](super::Completion) may share the point.
    At(StreamId, Arc<SyncPoint>),
}

impl End {
    fn stream(&self) -> StreamId {
        match self {
            Self::Open(stream) => stream.id(),
            Self::At(stream, _) => *stream,
        }
    }
}

impl UsageState {
    /// The ends of the uses that conflict with `access`, but for those on the stream `except`.
    fn conflicts(
        &mut self,
        access: Access,
        borrow: BorrowKind,
        except: Option<StreamId>,
    ) -> Vec<Arc<SyncPoint>> {
        let mut points = Vec::new();
        self.uses.retain_mut(|(earlier, end)| {
            if !earlier.conflicts_with(access) || Some(end.stream()) == except {
                return true;
            }
            let (point, is_queued) = match end {
                End::At(_, point) => ((!point.is_known_done()).then(|| point.clone()), true),
                // While its work may be yet to come, an open use stays open.
                End::Open(stream) => (
                    self.timelines.end_in_passing(stream).map(Arc::new),
                    borrow == BorrowKind::Exclusive
                        || (borrow, *earlier) == (BorrowKind::Shared, Access::Write),
                ),
            };
            let Some(point) = point else { return !is_queued };
            if is_queued {
                *end = End::At(end.stream(), point.clone());
            }
            points.push(point);
            true
        });
        points
    }

    /// Makes later work on `stream` wait for the uses that conflict with `access`.
    pub fn order(&mut self, stream: &Stream, access: Access, borrow: BorrowKind) -> Result<()> {
        for point in self.conflicts(access, borrow, Some(stream.id())) {
            if point.timeline.order_before(stream, point.stamp)? < point.stamp {
                return Err(ErrorKind::Unordered.into());
            }
        }
        Ok(())
    }

    /// Notes that the work queued on `stream` so far uses the buffer.
    pub fn note_queued(&mut self, stream: &Stream, access: Access) -> Option<Arc<SyncPoint>> {
        let point = Arc::new(self.timelines.end_of(stream)?);
        self.add(access, End::At(stream.id(), point.clone()));
        Some(point)
    }

    fn add(&mut self, access: Access, end: End) {
        let must_poll = self.uses.len() > MAX_UNPOLLED;
        self.uses.retain(|(earlier, known)| {
            let is_covered = known.stream() == end.stream() && *earlier <= access;
            match known {
                End::Open(_) => !(is_covered && matches!(end, End::Open(_))),
                End::At(_, point) if is_covered => {
                    // Or a buffer that is copied again and again would keep an event for each copy.
                    if Arc::strong_count(point) == 1 {
                        point.timeline.forget_mark(point.stamp);
                    }
                    false
                }
                End::At(_, point) => !(must_poll && point.is_done() == Ok(true)),
            }
        });
        self.uses.push((access, end));
    }
}

impl Usage {
    pub fn new(timelines: &Arc<StreamTimelines>) -> Self {
        let (uses, unnamed, graphs, host, launching, recording) = Default::default();
        let timelines = timelines.clone();
        Self(Mutex::new(UsageState {
            timelines,
            uses,
            unnamed,
            graphs,
            host,
            launching,
            recording,
        }))
    }

    pub(super) fn state(&self) -> UsageGuard<'_> {
        self.0.lock()
    }

    /// Locks it once no conflicting launch is half-way queued, for such a one has no event to wait
    /// for yet. `None` if that takes longer than `timeout`.
    pub(super) fn try_between_launches(
        &self,
        access: Access,
        timeout: Duration,
    ) -> Option<UsageGuard<'_>> {
        let mut first_seen = None;
        loop {
            let state = self.state();
            if !state.launching.iter().any(|launch| launch.conflicts_with(access)) {
                return Some(state);
            }
            drop(state);
            let waited = first_seen.get_or_insert_with(Instant::now).elapsed();
            if waited > timeout {
                return None;
            }
            std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        }
    }

    pub(super) fn between_launches(&self, access: Access) -> UsageGuard<'_> {
        self.try_between_launches(access, Duration::MAX).expect("the wait has no end")
    }

    /// Lets `work` queue one access on `stream`, after the conflicting ones. It returns the end of
    /// that access, unless it has finished already, or was captured.
    pub fn queue(
        self: &Arc<Self>,
        stream: &Stream,
        access: Access,
        work: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<Option<Arc<SyncPoint>>> {
        // Otherwise another thread could begin a capture that takes in the work, but not the buffer.
        let no_capture_begins = stream.device().hold_off_captures();
        if let Some(capture) = self.join_capture(stream, access)? {
            work()?;
            graph::note(self, capture, stream, access, Tail::Event(stream.record_event()?));
            return Ok(None);
        }
        // Held throughout, so that the uses of one stream are noted in its order.
        let mut state = self.between_launches(access);
        state.order(stream, access, BorrowKind::of(access))?;
        work()?;
        let point = state.note_queued(stream, access);
        drop(state);
        if no_capture_begins.is_err()
            && let Ok(Some(capture)) = stream.capture()
        {
            graph::keep_alive(self, &capture, stream.device(), access)?;
        }
        Ok(point)
    }

    /// As `queue`, for a write by the user's own code, which may run for any time or panic.
    pub fn around<T>(self: &Arc<Self>, stream: &Stream, work: impl FnOnce() -> T) -> Result<T> {
        if let Some(capture) = self.join_capture(stream, Access::Write)? {
            let outcome = work();
            graph::note(self, capture, stream, Access::Write, Tail::Event(stream.record_event()?));
            return Ok(outcome);
        }
        let mut state = self.between_launches(Access::Write);
        state.order(stream, Access::Write, BorrowKind::Exclusive)?;
        state.recording = Some(stream.id());
        drop(state);
        let _recording = Recording { usage: self, stream };
        Ok(work())
    }

    /// As `queue`, for an access that other code queues before the caller's borrow ends.
    #[cfg(feature = "cuda")]
    pub fn expect(self: &Arc<Self>, stream: &Stream, access: Access) -> Result<()> {
        if let Some(capture) = self.join_capture(stream, access)? {
            graph::note(self, capture, stream, access, Tail::Open(stream.clone()));
            return Ok(());
        }
        let mut state = self.between_launches(access);
        state.order(stream, access, BorrowKind::of(access))?;
        state.add(access, End::Open(stream.clone()));
        Ok(())
    }

    /// Notes a write by the work that is queued on `stream` until the buffer is next used or dropped.
    /// It orders nothing.
    pub fn declare(self: &Arc<Self>, stream: &Stream) -> Result<()> {
        match stream.capture()? {
            Some(capture) => graph::keep_alive(self, &capture, stream.device(), Access::Write),
            None => {
                self.state().add(Access::Write, End::Open(stream.clone()));
                Ok(())
            }
        }
    }

    /// The ends of the queued work that conflicts with `access`.
    pub fn conflicts(&self, access: Access, borrow: BorrowKind) -> Vec<Arc<SyncPoint>> {
        self.state().conflicts(access, borrow, None)
    }

    /// Keeps the buffer from being reused before `point`, which is on an unnamed stream.
    pub fn delay_reuse(&self, point: SyncPoint) {
        self.state().unnamed.push(point);
    }

    /// For a buffer that has been dropped: the work that must finish before it is reused, and
    /// whether a graph keeps it and so may add more. It lets go of the streams of open uses.
    pub fn outstanding(&self) -> (Vec<SyncPoint>, bool) {
        let mut state = self.state();
        let uses = state.conflicts(Access::Write, BorrowKind::Exclusive, None);
        let unnamed = state.unnamed.iter().filter(|it| !it.is_known_done()).cloned();
        (
            uses.into_iter().map(Arc::unwrap_or_clone).chain(unnamed).collect(),
            !state.graphs.is_empty(),
        )
    }

    /// The devices whose deferred queues tell of the end of its graphs.
    pub fn graph_devices(&self) -> Vec<Device> {
        self.state().graphs.iter().map(|graph| graph.device.clone()).collect()
    }

    /// Gives the buffer to the stream's capture, if there is one, and orders the stream after that
    /// capture's conflicting uses.
    fn join_capture(
        self: &Arc<Self>,
        stream: &Stream,
        access: Access,
    ) -> Result<Option<CaptureId>> {
        let Some(capture) = stream.capture()? else {
            // The default stream is out of bounds while a stream that it waits for is captured.
            return Ok(stream.refuse_capture().map(|()| None)?);
        };
        if capture.is_foreign() {
            // Its launches cannot be made to wait. Earlier work on the captured streams themselves
            // has no event, and is left to their own order.
            for point in self.conflicts(access, BorrowKind::of(access)) {
                match wait_by_event(&point, Duration::MAX) {
                    Err(error) if error.kind() != &ErrorKind::Unordered => return Err(error),
                    _ => {}
                }
            }
        }
        graph::keep_alive(self, &capture, stream.device(), access)?;
        graph::order(self, capture.id(), stream, access).map(|()| Some(capture.id()))
    }
}

/// Records the end of a write by the user's own code, even if that code panics.
struct Recording<'a> {
    usage: &'a Usage,
    stream: &'a Stream,
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if !self.stream.device().origin().is_forked() {
            let mut state = self.usage.state();
            state.recording = None;
            state.note_queued(self.stream, Access::Write);
        }
    }
}
