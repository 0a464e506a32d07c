//! A pending list that threads share, whose values are dropped once their work has finished.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::deadline::Deadline;
use super::long_wait::warn_if_long;
use super::pending::{Pending, PendingList};
use super::sync_point::SyncPoint;
use super::timeline::Timeline;
use crate::Result;
use crate::backend::poll_for;
use crate::lock::{Mutex, rank};

/// A poll takes microseconds, unless a callback that it runs is itself waiting here.
const MAX_POLL: Duration = Duration::from_millis(100);

/// Values to drop once queued work has finished. They are dropped with no lock held.
#[derive(Debug)]
pub struct PendingFrees<T> {
    list: Mutex<rank::PendingFrees, PendingList<T>>,
    /// It spares a poll the lock while nothing waits.
    has_entries: AtomicBool,
    polls: Mutex<rank::Leaf, Polls>,
}

/// The polls that are under way. Each may hold timelines, and values that it is about to drop.
#[derive(Debug, Default)]
struct Polls {
    /// How many have ever begun. A poll's ticket is this count from before it began.
    begun: u64,
    open_tickets: Vec<u64>,
}

struct OpenPoll<'a> {
    polls: &'a Mutex<rank::Leaf, Polls>,
    ticket: u64,
}

impl<'a> OpenPoll<'a> {
    fn begin(polls: &'a Mutex<rank::Leaf, Polls>) -> Self {
        let mut state = polls.lock();
        let ticket = state.begun;
        state.begun += 1;
        state.open_tickets.push(ticket);
        Self { polls, ticket }
    }
}

impl Drop for OpenPoll<'_> {
    fn drop(&mut self) {
        self.polls.lock().open_tickets.retain(|&ticket| ticket != self.ticket);
    }
}

impl<T> Default for PendingFrees<T> {
    fn default() -> Self {
        Self { list: Mutex::default(), has_entries: false.into(), polls: Mutex::default() }
    }
}

impl<T> PendingFrees<T> {
    /// Keeps `value` until the work that `users`, which are not none, have been given so far has finished.
    /// Returns the entry's [serial](Pending::serial).
    pub fn push(&self, value: T, bytes: u64, users: &[Arc<Timeline>]) -> u64 {
        let until = users.iter().map(SyncPoint::marked_now).collect();
        let mut list = self.list.lock();
        let serial = list.next_serial();
        list.push(value, bytes, until);
        self.has_entries.store(true, SeqCst);
        serial
    }

    /// Drops the values with these serials now, since the caller has found their work to be ordered.
    pub fn release(&self, serials: &[u64]) {
        if !serials.is_empty() {
            let taken = self.list.lock().take_chosen(|it| serials.contains(&it.serial));
            drop(taken);
        }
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
        let _open = OpenPoll::begin(&self.polls);
        let awaited = self.inspect(|list| list.awaited().to_vec());
        let outcome = awaited.iter().map(|it| it.is_done().map(drop)).fold(Ok(()), Result::and);
        let mut list = self.list.lock();
        let finished = list.take_passed(Timeline::finished);
        self.has_entries.store(!list.is_empty(), SeqCst);
        drop(list);
        drop(finished);
        outcome
    }

    /// As [`poll`](Self::poll), after waiting until `deadline` for the work on the `chosen` values.
    /// It does not wait for captured work, or for what other threads add meanwhile.
    ///
    /// Afterwards no poll holds those values or their timelines, so their streams can be given up.
    pub fn wait_for(&self, chosen: impl Fn(&Pending<T>) -> bool, deadline: Deadline) -> Result<()> {
        self.poll()?;
        let mut points = Vec::new();
        self.inspect(|list| {
            let all = list.iter().filter(|it| chosen(it)).flat_map(|it| &it.until);
            all.for_each(|point| point.merge_into(&mut points));
        });
        if let Some(device) = points.first().map(|it| it.timeline.device().ordinal()) {
            // Weak, so that a long wait for one stream does not keep all the others in use.
            let awaited: Vec<_> =
                points.drain(..).map(|it| (Arc::downgrade(&it.timeline), it.stamp)).collect();
            warn_if_long(device, || {
                let mut alive =
                    awaited.iter().filter_map(|(it, stamp)| Some((it.upgrade()?, stamp)));
                alive.try_for_each(|(it, &stamp)| it.wait(stamp, deadline.left()).map(drop))
            })?;
            self.poll()?;
        }
        // Another thread's poll may have taken them out, and not have dropped them yet.
        let begun = self.polls.lock().begun;
        let earlier_have_ended = || self.polls.lock().open_tickets.iter().all(|&it| it >= begun);
        poll_for(MAX_POLL, || Ok(earlier_have_ended())).map(drop)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::sim::Simulator;
    use crate::sync::Scope;

    #[test]
    fn after_a_wait_no_other_threads_poll_holds_the_timeline() {
        let device = Simulator::new().driver().device(0).unwrap();
        let (frees, is_over) = (PendingFrees::default(), AtomicBool::new(false));
        let still_held = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    frees.poll().unwrap();
                }
            });
            let still_held = (0..2000).filter(|_| {
                let (stream, timeline) =
                    (device.new_stream().unwrap(), Timeline::new(&device, Scope::Stream));
                timeline.open(&stream);
                frees.push((), 0, std::slice::from_ref(&timeline));
                frees.wait_for(|_| true, Deadline::after(Duration::from_secs(10))).unwrap();
                Arc::strong_count(&timeline) > 1
            });
            let count = still_held.count();
            is_over.store(true, SeqCst);
            count
        });
        assert_eq!(still_held, 0);
    }
}
