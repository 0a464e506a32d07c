//! A pending list that threads share, whose values are dropped once their work has finished.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::deadline::Deadline;
use super::long_wait::warn_if_long;
use super::pending::{Pending, PendingList};
use super::sync_point::SyncPoint;
use super::timeline::Timeline;
use crate::Result;
use crate::backend::poll_for;
use crate::lock::{Mutex, rank};

/// Dropping a value takes microseconds, unless a callback that it runs is itself waiting here.
const MAX_DROPPING: Duration = Duration::from_millis(100);

/// Values to drop once queued work has finished. They are dropped with no lock held.
#[derive(Debug)]
pub struct PendingFrees<T> {
    list: Mutex<rank::PendingFrees, PendingList<T>>,
    /// It spares a poll the lock while nothing waits.
    has_entries: AtomicBool,
    /// How many polls have taken values out of the list, and not yet dropped them.
    dropping: AtomicUsize,
}

impl<T> Default for PendingFrees<T> {
    fn default() -> Self {
        Self { list: Mutex::default(), has_entries: false.into(), dropping: 0.into() }
    }
}

impl<T> PendingFrees<T> {
    /// Keeps `value` until the work that `users`, which are not none, have been given so far has finished.
    pub fn push(&self, value: T, bytes: u64, users: &[std::sync::Arc<Timeline>]) {
        let until = users.iter().map(SyncPoint::marked_now).collect();
        let mut list = self.list.lock();
        list.push(value, bytes, until);
        self.has_entries.store(true, SeqCst);
    }

    /// Looks at the list under its lock.
    pub fn inspect<U>(&self, look: impl FnOnce(&PendingList<T>) -> U) -> U {
        look(&self.list.lock())
    }

    /// Drops the values whose work has finished. Never waits. Those that a failing call concerns
    /// stay for the next poll.
    pub fn poll(&self) -> Result<()> {
        if !self.has_entries.load(SeqCst) {
            return Ok(());
        }
        let awaited = self.inspect(|list| list.awaited().to_vec());
        let outcome = awaited.iter().map(|it| it.is_done().map(drop)).fold(Ok(()), Result::and);
        let mut list = self.list.lock();
        let finished = list.take_passed(Timeline::finished);
        let is_dropping = usize::from(!finished.is_empty());
        self.dropping.fetch_add(is_dropping, SeqCst);
        self.has_entries.store(!list.is_empty(), SeqCst);
        drop(list);
        drop(finished);
        self.dropping.fetch_sub(is_dropping, SeqCst);
        outcome
    }

    /// As [`poll`](Self::poll), after waiting until `deadline` for the work on the `chosen` values.
    /// It does not wait for captured work, or for what other threads add meanwhile.
    pub fn wait_for(&self, chosen: impl Fn(&Pending<T>) -> bool, deadline: Deadline) -> Result<()> {
        self.poll()?;
        let mut awaited = Vec::new();
        self.inspect(|list| {
            let points = list.iter().filter(|it| chosen(it)).flat_map(|it| &it.until);
            points.for_each(|point| point.merge_into(&mut awaited));
        });
        if let Some(first) = awaited.first() {
            let wait = |it: &SyncPoint| it.timeline.wait(it.stamp, deadline.left()).map(drop);
            warn_if_long(first.timeline.device().ordinal(), || awaited.iter().try_for_each(wait))?;
            self.poll()?;
        }
        // Another thread's poll may have taken them out, and not have dropped them yet.
        poll_for(MAX_DROPPING, || Ok(self.dropping.load(SeqCst) == 0)).map(drop)
    }
}
