//! Releases that a drop could not make without waiting for the GPU.

use crate::{Device, Result, lock};

/// Something to give back to the driver once the GPU has finished with it.
pub trait Deferred: Send + 'static {
    /// Gives back what it can, and says whether that was everything.
    ///
    /// With `after_synchronize`, all work queued before [`Device::defer`] has finished and calls
    /// that wait are allowed. Without it, this must not wait for the GPU.
    fn try_release(&mut self, after_synchronize: bool) -> bool;
}

impl Device {
    /// Releases `item` now if that needs no wait, and otherwise queues it.
    ///
    /// The queue is tried again by [`poll_deferred`](Self::poll_deferred), and emptied by
    /// [`synchronize`](Self::synchronize). Releases that the driver refused are queued too.
    pub fn defer(&self, item: impl Deferred) {
        self.release_or_queue(vec![Box::new(item)], false);
    }

    /// Makes the queued releases that need no wait, and says whether the queue is now empty.
    pub fn poll_deferred(&self) -> bool {
        self.release_or_queue(self.take_deferred(), false);
        lock(self.deferred()).is_empty()
    }

    /// Waits for all work on the device, then makes the queued releases.
    pub fn synchronize(&self) -> Result<()> {
        // Taken first: the wait says nothing about what another thread defers meanwhile.
        let items = self.take_deferred();
        let waited = self.backend().synchronize();
        self.release_or_queue(items, waited.is_ok());
        waited
    }

    fn take_deferred(&self) -> Vec<Box<dyn Deferred>> {
        std::mem::take(&mut lock(self.deferred()))
    }

    /// Runs outside the queue's lock, since releasing one thing may defer another.
    fn release_or_queue(&self, mut items: Vec<Box<dyn Deferred>>, after_synchronize: bool) {
        items.retain_mut(|item| !item.try_release(after_synchronize));
        if !items.is_empty() {
            lock(self.deferred()).append(&mut items);
        }
    }
}
