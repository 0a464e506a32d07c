//! Releases that a drop could not make without waiting for the GPU.

use std::time::{Duration, Instant};

use crate::{Device, ErrorKind, Result, unless_it_panics};

/// One release may defer another: a graph lets go of a buffer, that of its cache, and that of its
/// memory. Each needs a wait of its own.
const MAX_ROUNDS: usize = 4;

/// Something to give back to the driver once the GPU has finished with it.
pub trait Deferred: Send + 'static {
    /// Gives back what it can, and says whether that was everything.
    ///
    /// With `after_synchronize`, all work queued before [`Device::defer`] has finished and calls
    /// that wait are allowed. Without it, this must not wait for the GPU. An item that panics is
    /// never dropped.
    fn try_release(&mut self, after_synchronize: bool) -> bool;
}

impl Device {
    /// Releases `item` now if that needs no wait, and otherwise queues it.
    ///
    /// The queue is tried again by [`poll_deferred`](Self::poll_deferred), and emptied by
    /// [`synchronize`](Self::synchronize). Releases that the driver refused are queued too.
    pub fn defer(&self, item: impl Deferred) {
        if self.origin().is_usable() {
            self.release_or_queue([Box::new(item) as _], false);
        } else {
            std::mem::forget(item);
        }
    }

    /// Queues `item` without trying it, for code that must not call the driver.
    pub fn defer_untried(&self, item: impl Deferred) {
        if self.origin().is_usable() {
            self.0.deferred.push(Box::new(item));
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
        self.release_or_queue(self.take_deferred(), false);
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
        for round in 0..MAX_ROUNDS {
            // Taken first: the wait says nothing about what another thread defers meanwhile.
            let items = self.take_deferred();
            let finished = wait();
            // The wait may have ended graphs of other code, which queue what they kept.
            let is_more = !self.0.deferred.is_empty();
            let is_worth_another = is_more
                | self.release_or_queue(items, finished == Ok(true))
                | !self.0.unretained.is_empty();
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

    /// It takes no lock, and allocates nothing if the queue is empty.
    fn take_deferred(&self) -> Vec<Box<dyn Deferred>> {
        (0..self.0.deferred.len()).map_while(|_| self.0.deferred.pop()).collect()
    }

    /// Says whether any item was released.
    fn release_or_queue(
        &self,
        items: impl IntoIterator<Item = Box<dyn Deferred>>,
        after_synchronize: bool,
    ) -> bool {
        let mut released_any = false;
        for mut item in items {
            match unless_it_panics(|| item.try_release(after_synchronize)) {
                Some(false) => {
                    self.0.deferred.push(item);
                    continue;
                }
                Some(true) => drop(unless_it_panics(|| drop(item))),
                // Work may still use what it holds.
                None => std::mem::forget(item),
            }
            released_any = true;
        }
        released_any
    }
}
