//! The rows between the threads that allocate and the one that writes.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Condvar};
use std::time::Duration;

use gpu_sys::Origin;
use gpu_sys::lock::{Mutex, MutexGuard, rank};

use super::Row;
use crate::error::FileError;
use crate::tracking::CallSite;

/// So many rows wake the writer. Fewer are written after `PERIOD`, which is what a kill can lose.
const BATCH: usize = 1 << 13;
const PERIOD: Duration = Duration::from_millis(50);
/// With so many rows queued, calls wait for the writer.
const CAPACITY: usize = 1 << 17;
/// A disk that takes longer than this to answer ends the recording, rather than hold up the program.
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Queue {
    pub origin: Origin,
    pub path: PathBuf,
    max_wait: Duration,
    state: Mutex<rank::Leaf, State>,
    has_work: Condvar,
    has_progressed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    rows: Vec<Row>,
    /// Once it is set, rows are thrown away.
    is_closed: bool,
    failure: Option<FileError>,
    /// How many batches the writer has taken, and written.
    taken: u64,
    written: u64,
    /// Whether a thread waits for the next batch.
    is_urgent: bool,
    has_ended: bool,
}

/// The queue, locked, with room for one call's rows.
pub(crate) struct Entry<'a> {
    queue: &'a Queue,
    state: MutexGuard<'a, rank::Leaf, State>,
}

/// What follows a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    More,
    End,
    /// Later rows were lost, so the file must not look complete.
    BreakOff,
}

impl Queue {
    pub fn new(origin: Origin, path: PathBuf) -> Self {
        let (state, has_work, has_progressed) = Default::default();
        Self { origin, path, max_wait: MAX_WAIT, state, has_work, has_progressed }
    }

    #[inline]
    pub fn entry(&self) -> Entry<'_> {
        let mut state = self.state.lock();
        if state.rows.len() >= CAPACITY && !state.is_closed {
            state = self.wait_until(state, |it| it.rows.len() < CAPACITY);
        }
        Entry { queue: self, state }
    }

    pub fn flush(&self) -> Result<(), FileError> {
        let mut state = self.state.lock();
        let batch = state.taken + 1;
        state.is_urgent = true;
        self.wait_until(state, |it| it.written >= batch).failure.clone().map_or(Ok(()), Err)
    }

    /// Has the writer complete the file, and waits for that.
    pub fn close(&self) {
        if !self.origin.is_forked() {
            let mut state = self.state.lock();
            state.is_closed = true;
            drop(self.wait_until(state, |_| false));
        }
    }

    /// Waits for work, and swaps the queued rows into `batch`, which is empty.
    pub fn take(&self, batch: &mut Vec<Row>) -> Next {
        let is_idle = |it: &mut State| it.rows.len() < BATCH && !it.is_urgent && !it.is_closed;
        let (mut state, _) = self.state.lock().wait_while(&self.has_work, PERIOD, is_idle);
        std::mem::swap(&mut state.rows, batch);
        (state.taken, state.is_urgent) = (state.taken + 1, false);
        if batch.len() >= CAPACITY {
            self.has_progressed.notify_all();
        }
        match state.failure {
            Some(_) => Next::BreakOff,
            None if state.is_closed => Next::End,
            None => Next::More,
        }
    }

    /// Says that the batch last taken is in the file.
    pub fn confirm(&self, next: Next) {
        let mut state = self.state.lock();
        (state.written, state.has_ended) = (state.taken, next != Next::More);
        self.has_progressed.notify_all();
    }

    /// Ends the recording. The program goes on.
    pub fn fail(&self, error: io::Error) {
        let failure = FileError::new(&self.path, error);
        let mut state = self.state.lock();
        (state.is_closed, state.rows) = (true, Vec::new());
        state.failure.get_or_insert(failure.clone());
        self.has_progressed.notify_all();
        // A subscriber may need a lock that a waiting thread holds.
        drop(state);
        tracing::warn!(%failure, "recording has stopped");
    }

    /// It also returns once the writer has ended or failed.
    #[cold]
    fn wait_until<'a>(
        &self,
        state: MutexGuard<'a, rank::Leaf, State>,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, rank::Leaf, State> {
        let must_wait = |it: &mut State| !is_ready(it) && !it.has_ended && it.failure.is_none();
        self.has_work.notify_one();
        let (mut state, timed_out) =
            state.wait_while(&self.has_progressed, self.max_wait, must_wait);
        if timed_out {
            let error = io::Error::new(io::ErrorKind::TimedOut, "the disk does not answer");
            (state.is_closed, state.failure) = (true, Some(FileError::new(&self.path, error)));
            self.has_progressed.notify_all();
        }
        state
    }
}

impl Entry<'_> {
    #[inline(always)]
    pub fn push(&mut self, row: Row) {
        let State { rows, is_closed, .. } = &mut *self.state;
        rows.push(row);
        if *is_closed {
            rows.pop();
        } else if rows.len() == BATCH {
            self.queue.has_work.notify_one();
        }
    }

    #[inline(always)]
    pub fn push_site(&mut self, site: Option<&Arc<CallSite>>) {
        if let Some(site) = site {
            self.push(Row::Site(site.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_that_hangs_ends_the_recording_and_the_file_does_not_look_complete() {
        let origin = gpu_sys::sim::Simulator::new().driver().device(0).unwrap().origin();
        let queue = Queue { max_wait: Duration::from_millis(1), ..Queue::new(origin, "a".into()) };
        (0..2 * CAPACITY).for_each(|_| queue.entry().push(Row::Trim { pool: 0 }));
        assert_eq!(
            queue.flush().unwrap_err().to_string(),
            "cannot write a: the disk does not answer"
        );
        queue.close();
        let mut batch = Vec::new();
        assert!(queue.take(&mut batch) == Next::BreakOff && batch.len() == CAPACITY);
    }
}
