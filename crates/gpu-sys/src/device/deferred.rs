//! Releases that a drop could not make without waiting for the GPU.

use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;

use crate::{Device, ErrorKind, Result, unless_it_panics};

/// One release may defer another: a graph lets go of a buffer, that of its cache, and that of its
/// memory. Each needs a wait of its own.
const MAX_ROUNDS: usize = 4;
/// How many parked items a poll tries in vain before it stops.
const PARKED_PER_POLL: usize = 8;

/// Something to give back to the driver once the GPU has finished with it.
pub trait Deferred: Send + 'static {
    /// Gives back what it can, and says whether that was everything.
    ///
    /// With `after_synchronize`, all work queued before [`Device::defer`] has finished and calls
    /// that wait are allowed. Without it, this must not wait for the GPU. An item that panics is
    /// never dropped.
    fn try_release(&mut self, after_synchronize: bool) -> bool;

    /// Whether only a synchronisation can finish what the last try has left. Polls then try it
    /// rarely, so that their cost does not grow with the number of such items.
    fn needs_synchronize(&self) -> bool {
        false
    }
}

/// A value that queued work may still use. Once [deferred](Device::defer), it is dropped by the
/// device's next synchronisation.
#[derive(Debug)]
pub struct UntilSynchronized<T>(pub T);

impl<T: Send + 'static> Deferred for UntilSynchronized<T> {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        after_synchronize
    }

    fn needs_synchronize(&self) -> bool {
        true
    }
}

/// A device's deferred releases. Neither queue takes a lock.
#[derive(Default)]
pub(super) struct DeferredQueues {
    /// Each poll tries all of these.
    polled: SegQueue<Box<dyn Deferred>>,
    /// These [need a synchronisation](Deferred::needs_synchronize). Polls try a few in turn, only to
    /// drop those whose memory has been released in another way.
    parked: SegQueue<Box<dyn Deferred>>,
}

impl DeferredQueues {
    fn is_empty(&self) -> bool {
        self.polled.is_empty() && self.parked.is_empty()
    }

    /// Says whether the item was released, and queues it otherwise.
    fn release_or_queue(&self, mut item: Box<dyn Deferred>, after_synchronize: bool) -> bool {
        let queue_if_left = || match item.try_release(after_synchronize) {
            true => None,
            false if item.needs_synchronize() => Some(&self.parked),
            false => Some(&self.polled),
        };
        match unless_it_panics(queue_if_left) {
            Some(Some(queue)) => {
                queue.push(item);
                return false;
            }
            Some(None) => drop(unless_it_panics(|| drop(item))),
            // Work may still use what it holds.
            None => std::mem::forget(item),
        }
        true
    }

    fn poll(&self) {
        let tries = items_of(&self.parked).map(|item| self.release_or_queue(item, false));
        tries.filter(|is_released| !is_released).take(PARKED_PER_POLL).for_each(drop);
        for item in Vec::from_iter(items_of(&self.polled)) {
            self.release_or_queue(item, false);
        }
    }
}

/// Pops the items that are in `queue` now, and not those that are pushed meanwhile.
fn items_of<T>(queue: &SegQueue<T>) -> impl Iterator<Item = T> {
    (0..queue.len()).map_while(|_| queue.pop())
}

impl Device {
    /// Releases `item` now if that needs no wait, and otherwise queues it.
    ///
    /// The queue is tried again by [`poll_deferred`](Self::poll_deferred), and emptied by
    /// [`synchronize`](Self::synchronize). Releases that the driver refused are queued too.
    pub fn defer(&self, item: impl Deferred) {
        if self.origin().is_usable() {
            self.0.deferred.release_or_queue(Box::new(item), false);
        } else {
            std::mem::forget(item);
        }
    }

    /// Queues `item` without trying it, for code that must not call the driver.
    pub fn defer_untried(&self, item: impl Deferred) {
        if self.origin().is_usable() {
            self.0.deferred.polled.push(Box::new(item));
        } else {
            std::mem::forget(item);
        }
    }

    /// Makes the queued releases that need no wait, and says whether nothing is left for
    /// [`synchronize`](Self::synchronize).
    pub fn poll_deferred(&self) -> bool {
        if !self.origin().is_usable() {
            return false;
        }
        self.0.deferred.poll();
        !self.has_deferred()
    }

    /// Waits for all work on the device, then makes the queued releases. While a capture is open it
    /// fails with [`ErrorKind::CaptureOpen`]. What another thread is trying to release at that moment
    /// may stay queued.
    pub fn synchronize(&self) -> Result<()> {
        self.release_after(|| self.wait_until_idle().map(|()| true)).map(drop)
    }

    /// As [`synchronize`](Self::synchronize), but returns false after `timeout`, and at once while
    /// a capture is open. Without [device events](Self::has_device_events) the wait has no bound.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        let finished = self.release_after(|| {
            self.count_wait(|| match self.record_event() {
                Err(error) if error.kind() == ErrorKind::NotSupported => {
                    self.wait_until_idle().map(|()| true)
                }
                event => event?.wait_timeout(timeout.saturating_sub(start.elapsed())),
            })
        });
        finished.or_else(|it| if it.kind() == ErrorKind::CaptureOpen { Ok(false) } else { Err(it) })
    }

    fn release_after(&self, wait: impl Fn() -> Result<bool>) -> Result<bool> {
        self.strict_backend()?;
        if self.has_open_capture() {
            // It may be one that failed to end, and waits in the queue.
            self.poll_deferred();
        }
        let queues = &self.0.deferred;
        for round in 0..MAX_ROUNDS {
            // Taken first: the wait says nothing about what another thread defers meanwhile.
            let items = Vec::from_iter(items_of(&queues.parked).chain(items_of(&queues.polled)));
            let finished = wait();
            // The wait may have ended graphs of other code, which queue what they kept.
            let mut is_worth_another = !queues.is_empty();
            for item in items {
                is_worth_another |= queues.release_or_queue(item, finished == Ok(true));
            }
            is_worth_another |= !self.0.unretained.is_empty();
            self.drop_unretained();
            if finished != Ok(true) && round == 0 {
                return finished;
            }
            if !is_worth_another || !self.has_deferred() {
                break;
            }
        }
        Ok(true)
    }

    fn has_deferred(&self) -> bool {
        !self.0.deferred.is_empty() || !self.0.unretained.is_empty()
    }
}
