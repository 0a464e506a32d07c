//! Giving memory back.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use gpu_sys::{Deferred, Device, PinnedMemory};

use super::Pool;
use crate::order::{Access, Fences, Holder, Usage};
use crate::{Result, lock};

impl Pool {
    pub fn trim(&self) -> Result<usize> {
        let start = Instant::now();
        for fence in self.pending_fences().iter().flatten() {
            // A block whose copies cannot be waited for stays pending.
            let _ = fence.wait(self.config.max_wait.saturating_sub(start.elapsed()));
        }
        self.poll_graphs();
        self.collect(&self.take_turn());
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

    /// Lets graphs that have ended drop their holds. That runs other code's drops, so no lock is held.
    pub(super) fn poll_graphs(&self) {
        let mut devices = Vec::new();
        for device in self.pending_usages().iter().flat_map(|usage| usage.graph_devices()) {
            if !devices.contains(&device) {
                device.poll_deferred();
                devices.push(device);
            }
        }
    }

    /// The work behind each dropped buffer, the latest dropped first. One that only a graph holds
    /// has nothing to wait for, and is left out.
    pub(super) fn pending_fences(&self) -> Vec<Fences> {
        let work_behind = |usage: Arc<Usage>| {
            let fences = usage.fences(Access::Write, Holder::Sole);
            (!fences.is_empty() || usage.graph_devices().is_empty()).then_some(fences)
        };
        self.pending_usages().into_iter().rev().filter_map(work_behind).collect()
    }

    fn pending_usages(&self) -> Vec<Arc<Usage>> {
        // A poll on another thread has the list to itself.
        let _missing = self.take_turn();
        self.state().pending.iter().map(|(_, usage)| usage.clone()).collect()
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
static CLOSING: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());

impl Closing {
    pub fn new(pool: Arc<Pool>) -> Self {
        if !pool.origin.is_forked() {
            let mut closing = lock(&CLOSING);
            closing.retain(|pool| pool.strong_count() > 0);
            closing.push(Arc::downgrade(&pool));
        }
        Self(pool)
    }

    /// Those of this device's driver.
    pub fn pools_of(device: &Device) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> = lock(&CLOSING).iter().filter_map(Weak::upgrade).collect();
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
            pool.collect(&pool.take_turn());
            if let (_, Err(error)) = pool.release_idle(usize::MAX) {
                tracing::warn!(%error, "unpinning put off");
            }
        }
        pool.state().counts.registrations == 0
    }
}
