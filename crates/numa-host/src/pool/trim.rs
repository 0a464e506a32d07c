//! Giving memory back.

use std::sync::{Arc, Weak};

use gpu_sys::lock::rank;
use gpu_sys::sync::Deadline;
use gpu_sys::{Deferred, Device, PinnedMemory, ProcessMutex};

use super::Pool;
use crate::Result;
use crate::order::wait_by_event;

impl Pool {
    pub fn trim(&self) -> Result<usize> {
        let deadline = Deadline::after(self.config.max_wait);
        for point in self.pending_work().iter().flatten() {
            // A block whose copies cannot be waited for stays pending.
            let _ = wait_by_event(point, deadline.left());
        }
        self.wait_for_unnamed(deadline)?;
        self.poll_graphs();
        self.collect(&self.lock_for_miss());
        let (released, outcome) = self.release_idle(usize::MAX);
        outcome.map(|()| released)
    }

    /// Unpins idle memory until `wanted` bytes have gone, and says how many have. It waits for the GPU.
    pub(super) fn release_idle(&self, wanted: usize) -> (usize, Result<()>) {
        let (mut released, _announced) = (0, Unpinning::announce(self));
        while released < wanted {
            let retired = self.state().retired.pop();
            let outcome = if let Some(mut memory) = retired {
                self.unpin(&mut memory, false).inspect_err(|_| self.state().retired.push(memory))
            } else {
                let Some(mut segment) = self.state().store.remove_idle() else { break };
                self.unpin(&mut segment.memory, false)
                    .inspect_err(|_| self.state().store.add(segment))
            };
            match outcome {
                Ok(size) => released += size,
                Err(error) => return (released, Err(error)),
            }
        }
        (released, Ok(()))
    }

    /// The only place where the pinned bytes fall. Memory that `is_lent` ends its loan with that.
    pub fn unpin(&self, memory: &mut PinnedMemory, is_lent: bool) -> Result<usize> {
        memory.free()?;
        let mut state = self.state();
        state.counts.pinned_bytes -= memory.size();
        state.counts.registrations -= 1;
        if is_lent {
            state.end_loan(memory.size());
        }
        Ok(memory.size())
    }
}

struct Unpinning<'a>(&'a Pool);

impl<'a> Unpinning<'a> {
    fn announce(pool: &'a Pool) -> Self {
        pool.state().unpinning += 1;
        Self(pool)
    }
}

impl Drop for Unpinning<'_> {
    fn drop(&mut self) {
        self.0.state().unpinning -= 1;
    }
}

/// A pool whose cache has been dropped. It waits in the device's deferred queue until its buffers
/// are back and all is unpinned, so they need no count of their own to keep it alive.
pub(crate) struct Closing(Arc<Pool>);

/// The device's queue is emptied only by a wait that would break other code's captures, so a
/// shortage finds them here.
static CLOSING: ProcessMutex<rank::Leaf, Vec<Weak<Pool>>> = ProcessMutex::new();

impl Closing {
    pub fn new(pool: Arc<Pool>) -> Self {
        if !pool.origin.is_forked() {
            let mut closing = CLOSING.lock();
            closing.retain(|pool| pool.strong_count() > 0);
            closing.push(Arc::downgrade(&pool));
        }
        Self(pool)
    }

    /// Those of this device's driver.
    pub fn pools_of(device: &Device) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> = CLOSING.lock().iter().filter_map(Weak::upgrade).collect();
        pools.retain(|pool| {
            !pool.origin.is_forked() && pool.source.device.shares_driver_with(device)
        });
        pools
    }
}

impl Deferred for Closing {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let pool = &self.0;
        if after_synchronize {
            pool.collect(&pool.lock_for_miss());
            if let (_, Err(error)) = pool.release_idle(usize::MAX) {
                tracing::warn!(%error, "unpinning is deferred");
            }
        }
        pool.state().counts.registrations == 0
    }

    fn needs_synchronize(&self) -> bool {
        true
    }
}
