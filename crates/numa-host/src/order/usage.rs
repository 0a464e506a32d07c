//! Who is using a buffer: streams, graphs and the host.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gpu_sys::{CaptureId, Device, Stream, StreamId};

use super::graph::{self, GraphUse, Tail};
use super::{Fence, Fences, Unfinished};
use crate::{ErrorKind, Result, lock};

/// Beyond this many uses, a new one first drops those that have finished.
const MAX_UNPOLLED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    pub fn conflicts_with(self, other: Self) -> bool {
        self.max(other) == Self::Write
    }
}

/// How the caller holds the buffer, which tells what other threads cannot be doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// By `&mut`: no other use is about to be queued.
    Sole,
    /// By `&`: no write is.
    Shared,
    /// A graph, which borrows nothing.
    Graph,
}

impl Holder {
    pub fn of(access: Access) -> Self {
        if access == Access::Write { Self::Sole } else { Self::Shared }
    }
}

#[derive(Default)]
pub(crate) struct Usage(Mutex<Users>);

#[derive(Default)]
pub(super) struct Users {
    uses: Vec<(Access, End)>,
    pub graphs: Vec<GraphUse>,
    /// The accesses of the open host guards.
    pub host: Vec<Access>,
    /// Launches that have been allowed, and are not among the uses yet.
    pub launching: Vec<Access>,
    /// The stream on which the user's own code is now queueing a write.
    pub recording: Option<StreamId>,
}

enum End {
    /// The use was declared ahead of its work, and runs to the stream's end.
    Open(Stream),
    Fenced(Arc<Fence>),
}

impl End {
    fn stream(&self) -> StreamId {
        match self {
            Self::Open(stream) => stream.id(),
            Self::Fenced(fence) => fence.stream,
        }
    }
}

impl Users {
    /// Fences for the uses that conflict with `access`, but for those on the stream `except`.
    fn conflicts(&mut self, access: Access, holder: Holder, except: Option<StreamId>) -> Fences {
        let mut fences = Fences::new();
        self.uses.retain_mut(|(earlier, end)| {
            if !earlier.conflicts_with(access) || Some(end.stream()) == except {
                return true;
            }
            let (fence, is_queued) = match end {
                End::Fenced(fence) => ((!fence.is_known_done()).then(|| fence.clone()), true),
                // While its work may be yet to come, a fence cannot stand in for an open use.
                End::Open(stream) => (
                    Fence::in_passing(stream),
                    holder == Holder::Sole || (holder, *earlier) == (Holder::Shared, Access::Write),
                ),
            };
            let Some(fence) = fence else { return !is_queued };
            if is_queued {
                *end = End::Fenced(fence.clone());
            }
            fences.push(fence);
            true
        });
        fences
    }

    /// Makes later work on `stream` wait for the uses that conflict with `access`.
    pub fn order(&mut self, stream: &Stream, access: Access, holder: Holder) -> Result<()> {
        let fences = self.conflicts(access, holder, Some(stream.id()));
        fences.iter().try_for_each(|fence| fence.order_before(stream))
    }

    /// Notes that the work queued on `stream` so far uses the buffer.
    pub fn fence(&mut self, stream: &Stream, access: Access) -> Option<Arc<Fence>> {
        let fence = Fence::at_end_of(stream)?;
        self.add(access, End::Fenced(fence.clone()));
        Some(fence)
    }

    fn add(&mut self, access: Access, end: End) {
        let must_poll = self.uses.len() > MAX_UNPOLLED;
        self.uses.retain(|(earlier, known)| {
            let is_covered = known.stream() == end.stream() && *earlier <= access;
            match known {
                End::Open(_) => !(is_covered && matches!(end, End::Open(_))),
                End::Fenced(fence) => !(is_covered || must_poll && fence.is_done() == Ok(true)),
            }
        });
        self.uses.push((access, end));
    }
}

impl Usage {
    pub(super) fn users(&self) -> MutexGuard<'_, Users> {
        lock(&self.0)
    }

    /// Locks it once no conflicting launch is half-way queued, for such a one has no fence to wait
    /// for yet. `None` if that takes longer than `timeout`.
    pub(super) fn try_between_launches(
        &self,
        access: Access,
        timeout: Duration,
    ) -> Option<MutexGuard<'_, Users>> {
        let mut first_seen = None;
        loop {
            let users = self.users();
            if !users.launching.iter().any(|launch| launch.conflicts_with(access)) {
                return Some(users);
            }
            drop(users);
            let waited = first_seen.get_or_insert_with(Instant::now).elapsed();
            if waited > timeout {
                return None;
            }
            std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        }
    }

    pub(super) fn between_launches(&self, access: Access) -> MutexGuard<'_, Users> {
        self.try_between_launches(access, Duration::MAX).expect("the wait has no end")
    }

    /// Lets `work` queue one access on `stream`, after the conflicting ones. It has no fence if it
    /// has finished already, or was captured.
    pub fn queue(
        self: &Arc<Self>,
        stream: &Stream,
        access: Access,
        work: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<Option<Arc<Fence>>> {
        // Otherwise another thread could begin a capture that takes in the work, but not the buffer.
        let no_capture_begins = stream.device().hold_off_captures();
        if let Some(capture) = self.join_capture(stream, access)? {
            work()?;
            graph::note(self, capture, stream, access, Tail::Event(stream.record_event()?));
            return Ok(None);
        }
        // Held throughout, so that the uses of one stream are noted in its order.
        let mut users = self.between_launches(access);
        users.order(stream, access, Holder::of(access))?;
        work()?;
        let fence = users.fence(stream, access);
        drop(users);
        if no_capture_begins.is_err()
            && let Ok(Some(capture)) = stream.capture()
        {
            graph::tie(self, &capture, stream.device(), access)?;
        }
        Ok(fence)
    }

    /// As `queue`, for a write by the user's own code, which may run for any time or panic.
    pub fn around<T>(self: &Arc<Self>, stream: &Stream, work: impl FnOnce() -> T) -> Result<T> {
        if let Some(capture) = self.join_capture(stream, Access::Write)? {
            let outcome = work();
            graph::note(self, capture, stream, Access::Write, Tail::Event(stream.record_event()?));
            return Ok(outcome);
        }
        let mut users = self.between_launches(Access::Write);
        users.order(stream, Access::Write, Holder::Sole)?;
        users.recording = Some(stream.id());
        drop(users);
        let _recording = Recording { usage: self, stream };
        Ok(work())
    }

    /// As `queue`, for an access that other code queues before the caller's borrow ends. Unless
    /// the stream `can_be_kept` or is captured it returns false, and the caller must wait for it.
    #[cfg(feature = "cuda")]
    pub fn expect(
        self: &Arc<Self>,
        stream: &Stream,
        access: Access,
        can_be_kept: bool,
    ) -> Result<bool> {
        if let Some(capture) = self.join_capture(stream, access)? {
            if can_be_kept {
                graph::note(self, capture, stream, access, Tail::Open(stream.clone()));
            }
            return Ok(true);
        }
        let mut users = self.between_launches(access);
        users.order(stream, access, Holder::of(access))?;
        if can_be_kept {
            users.add(access, End::Open(stream.clone()));
        }
        Ok(can_be_kept)
    }

    /// Notes a write by the work that is queued on `stream` until the next question. It orders nothing.
    pub fn declare(self: &Arc<Self>, stream: &Stream) -> Result<()> {
        match stream.capture()? {
            Some(capture) => graph::tie(self, &capture, stream.device(), Access::Write),
            None => {
                self.users().add(Access::Write, End::Open(stream.clone()));
                Ok(())
            }
        }
    }

    /// Fences for the queued work that conflicts with `access`.
    pub fn fences(&self, access: Access, holder: Holder) -> Fences {
        self.users().conflicts(access, holder, None)
    }

    /// Whether a buffer that has been dropped may be reused. Never waits.
    pub fn is_over(&self, unfinished: &mut Unfinished) -> bool {
        let mut users = self.users();
        users.graphs.is_empty()
            && users
                .conflicts(Access::Write, Holder::Sole, None)
                .iter()
                .all(|it| unfinished.is_done(it))
    }

    /// The devices whose deferred queues tell of the end of its graphs.
    pub fn graph_devices(&self) -> Vec<Device> {
        self.users().graphs.iter().map(|graph| graph.device.clone()).collect()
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
            for fence in self.fences(access, Holder::of(access)) {
                match fence.wait(Duration::MAX) {
                    Err(error) if error.kind() != &ErrorKind::Unordered => return Err(error),
                    _ => {}
                }
            }
        }
        graph::tie(self, &capture, stream.device(), access)?;
        graph::order(self, capture.id(), stream, access).map(|()| Some(capture.id()))
    }
}

/// Ends a write by the user's own code with a fence, even if that code panics.
struct Recording<'a> {
    usage: &'a Usage,
    stream: &'a Stream,
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if !self.stream.device().origin().is_forked() {
            let mut users = self.usage.users();
            users.recording = None;
            users.fence(self.stream, Access::Write);
        }
    }
}
