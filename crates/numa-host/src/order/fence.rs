//! The end of some queued work.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use gpu_sys::{Deferred, Event, Mark, Stream, StreamId};

use crate::{ErrorKind, Result, lock};

pub(crate) type Fences = Vec<Arc<Fence>>;
type Marker = fn(&Stream) -> gpu_sys::Result<Mark>;

#[derive(Debug)]
pub(crate) struct Fence {
    pub stream: StreamId,
    serial: u64,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Finished,
    Marked(Arc<Event>),
    /// No event could be recorded. That is tried again if the stream may be kept, and else the
    /// device's next synchronisation finishes it.
    Unmarked(Option<Stream>),
}

impl Fence {
    /// The present end of `stream`, or `None` if that has been reached. This cannot fail, because
    /// the work is queued already.
    pub fn at_end_of(stream: &Stream) -> Option<Arc<Self>> {
        Self::marked_by(Stream::mark, stream)
    }

    /// The same for a stream that the caller has not named, and which another thread may capture.
    pub fn in_passing(stream: &Stream) -> Option<Arc<Self>> {
        let mark = if stream.may_be_kept() { Stream::mark_in_passing } else { Stream::mark };
        Self::marked_by(mark, stream)
    }

    fn marked_by(mark: Marker, stream: &Stream) -> Option<Arc<Self>> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let state = match mark(stream) {
            Ok(Mark::Finished) => return None,
            Ok(Mark::Pending(event)) => State::Marked(Arc::new(event)),
            _ => State::Unmarked(stream.may_be_kept().then(|| stream.clone())),
        };
        let is_unmarked = matches!(state, State::Unmarked(_));
        let serial = NEXT_SERIAL.fetch_add(1, Relaxed);
        let fence = Arc::new(Self { stream: stream.id(), serial, state: Mutex::new(state) });
        if is_unmarked {
            stream.device().defer_untried(AtSynchronize(Arc::downgrade(&fence)));
        }
        Some(fence)
    }

    /// Never waits.
    pub fn is_done(&self) -> Result<bool> {
        match self.ask(Stream::mark_in_passing, Event::is_done) {
            Err(error) if error.kind() == &ErrorKind::Unordered => Ok(false),
            outcome => outcome,
        }
    }

    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.ask(Stream::mark, |event| event.wait_timeout(timeout))
    }

    /// Makes later work on `stream` wait for it.
    pub fn order_before(&self, stream: &Stream) -> Result<()> {
        self.event(Stream::mark)?.map_or(Ok(()), |event| Ok(stream.wait_event(&event)?))
    }

    pub fn is_known_done(&self) -> bool {
        matches!(*lock(&self.state), State::Finished)
    }

    fn ask(
        &self,
        mark: Marker,
        is_done: impl FnOnce(&Event) -> gpu_sys::Result<bool>,
    ) -> Result<bool> {
        let is_done = self.event(mark)?.map_or(Ok(true), |event| is_done(&event))?;
        if is_done {
            *lock(&self.state) = State::Finished;
        }
        Ok(is_done)
    }

    /// `None` once finished.
    fn event(&self, mark: Marker) -> Result<Option<Arc<Event>>> {
        let mut state = lock(&self.state);
        if let State::Unmarked(Some(stream)) = &*state {
            match mark(stream)? {
                Mark::Finished => *state = State::Finished,
                Mark::Pending(event) => *state = State::Marked(Arc::new(event)),
                _ => {}
            }
        }
        match &*state {
            State::Finished => Ok(None),
            State::Marked(event) => Ok(Some(event.clone())),
            State::Unmarked(_) => Err(ErrorKind::Unordered.into()),
        }
    }
}

struct AtSynchronize(Weak<Fence>);

impl Deferred for AtSynchronize {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let Some(fence) = self.0.upgrade() else { return true };
        if after_synchronize {
            *lock(&fence.state) = State::Finished;
        }
        after_synchronize
    }
}

/// The earliest fence of each stream that one round of polling has found unfinished. Later ones
/// need no driver call, which matters when the host is thousands of copies ahead.
#[derive(Default)]
pub(crate) struct Unfinished(HashMap<StreamId, u64>);

impl Unfinished {
    pub fn is_done(&mut self, fence: &Fence) -> bool {
        if self.0.get(&fence.stream).is_some_and(|&earliest| earliest < fence.serial) {
            return false;
        }
        let outcome = fence.ask(Stream::mark_in_passing, Event::is_done);
        if outcome == Ok(false) {
            self.0.insert(fence.stream, fence.serial);
        }
        outcome == Ok(true)
    }
}
