//! Freed blocks that a recorded stream may still use.
//!
//! Each gets its events at the free. The cache would record them only at its next miss, and over the
//! whole device, so a loop on a busy GPU would keep growing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use gpu_sys::{Device, Result};

use crate::lock;
use crate::long_wait::warn_if_long;
use crate::users::{End, User};

const POLL: Duration = Duration::from_micros(50);
/// Recycling takes microseconds, unless the observer that it calls is itself waiting here.
const MAX_RECYCLING: Duration = Duration::from_millis(100);

/// A block is in the queue of each of its users, and is free once it has left them all.
pub(crate) struct PendingFrees<T> {
    queues: Mutex<Vec<Queue<T>>>,
    /// How many polls have taken blocks out of the queues, and not yet recycled them.
    recycling: AtomicUsize,
}

/// One user's blocks, in the order of their frees. Its work ends in that order too, so a poll
/// stops at the first end that has not passed.
struct Queue<T> {
    user: User,
    marked: VecDeque<(End, Vec<Arc<T>>)>,
    /// A capture or a failure has kept their end from being marked.
    unmarked: Vec<Arc<T>>,
}

impl<T> Default for PendingFrees<T> {
    fn default() -> Self {
        Self { queues: Mutex::default(), recycling: AtomicUsize::new(0) }
    }
}

impl<T> PendingFrees<T> {
    /// Follow it with a [`poll`](Self::poll), which marks the users' ends.
    pub fn push(&self, block: T, users: &[User]) {
        let (block, mut queues) = (Arc::new(block), lock(&self.queues));
        for user in users {
            let index = queues.iter().position(|it| it.user == *user).unwrap_or_else(|| {
                let (marked, unmarked) = Default::default();
                queues.push(Queue { user: user.clone(), marked, unmarked });
                queues.len() - 1
            });
            queues[index].unmarked.push(block.clone());
        }
        // Under the lock, or another thread's poll could leave this as the last count.
        drop(block);
    }

    /// Passes the blocks that no work uses any more to `recycle`, with no lock held. Never waits.
    /// What a failing call concerns is asked about again the next time.
    pub fn poll(&self, recycle: impl FnMut(T)) -> Result<()> {
        let (mut queues, mut finished) = (lock(&self.queues), Vec::new());
        let outcome = queues.iter_mut().map(|it| it.poll(&mut finished)).fold(Ok(()), Result::and);
        let emptied: Vec<_> = queues.extract_if(.., |it| it.blocks().next().is_none()).collect();
        let is_recycling = usize::from(!finished.is_empty());
        self.recycling.fetch_add(is_recycling, SeqCst);
        drop((queues, emptied));
        finished.into_iter().for_each(recycle);
        self.recycling.fetch_sub(is_recycling, SeqCst);
        outcome
    }

    /// Gives each block to `describe`, which runs under the lock.
    pub fn map<U>(&self, describe: impl Fn(&T) -> U) -> Vec<U> {
        let (queues, mut seen) = (lock(&self.queues), HashSet::new());
        let blocks = queues.iter().flat_map(Queue::blocks);
        blocks.filter(|it| seen.insert(Arc::as_ptr(it))).map(|it| describe(it)).collect()
    }

    /// As `poll`, after waiting for the `chosen` blocks of `device` for at most `max_wait`. Captured
    /// work does not finish, so it is not waited for, and neither is what other threads free meanwhile.
    pub fn outlast(
        &self,
        (device, max_wait): (&Device, Duration),
        chosen: impl Fn(&T) -> bool,
        mut recycle: impl FnMut(T),
    ) -> Result<()> {
        self.poll(&mut recycle)?;
        let (start, mut unseen_on) = (Instant::now(), Vec::new());
        // The weak counts keep later blocks from getting the same addresses.
        let awaited: HashMap<_, _> = (lock(&self.queues).iter().flat_map(Queue::blocks))
            .filter(|it| chosen(it))
            .map(|it| (Arc::as_ptr(it), Arc::downgrade(it)))
            .collect();
        let has_events = || self.any_end(&awaited, End::has_event);
        self.any_end(&awaited, |end| {
            unseen_on.extend(end.unseen_on().filter(|it| !unseen_on.contains(*it)).cloned());
            false
        });
        if !unseen_on.is_empty() || has_events() {
            warn_if_long(device.ordinal(), || -> Result<()> {
                for device in unseen_on {
                    if device.expects_hidden_captures() {
                        device.wait_for_queued_work()?;
                    } else {
                        device.synchronize_timeout(max_wait.saturating_sub(start.elapsed()))?;
                    }
                }
                while self
                    .poll(&mut recycle)
                    .map(|()| start.elapsed() < max_wait && has_events())?
                {
                    std::thread::sleep(POLL);
                }
                Ok(())
            })?;
        }
        // Another thread's poll may have taken them out, and not have recycled them yet.
        let start = Instant::now();
        while self.recycling.load(SeqCst) > 0 && start.elapsed() < MAX_RECYCLING {
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// Whether an end that one of the `awaited` blocks waits for meets `test`.
    fn any_end(
        &self,
        awaited: &HashMap<*const T, Weak<T>>,
        mut test: impl FnMut(&End) -> bool,
    ) -> bool {
        let queues = lock(&self.queues);
        let mut batches = queues.iter().flat_map(|queue| &queue.marked);
        batches.any(|(end, blocks)| {
            blocks.iter().any(|it| awaited.contains_key(&Arc::as_ptr(it))) && test(end)
        })
    }
}

impl<T> Queue<T> {
    fn blocks(&self) -> impl Iterator<Item = &Arc<T>> {
        self.marked.iter().flat_map(|(_, blocks)| blocks).chain(&self.unmarked)
    }

    fn poll(&mut self, finished: &mut Vec<T>) -> Result<()> {
        if !self.unmarked.is_empty()
            && let Some(end) = self.user.end()?
        {
            self.marked.push_back((end, std::mem::take(&mut self.unmarked)));
        }
        while let Some((end, blocks)) = self.marked.front_mut()
            && end.has_passed()?
        {
            finished.extend(blocks.drain(..).filter_map(Arc::into_inner));
            self.marked.pop_front();
        }
        Ok(())
    }
}
