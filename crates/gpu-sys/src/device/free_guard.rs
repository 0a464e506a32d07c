//! Holding off the frees that wait for the whole device.

use std::sync::Condvar;
use std::thread::ThreadId;
use std::time::Duration;

use crate::lock::{Mutex, rank};
use crate::{Device, Error, ErrorKind, Result};

/// While it lives, this crate frees no plain or pinned memory on its device.
///
/// Such a free waits for all GPU work and stalls other threads' launches meanwhile. That deadlocks
/// a collective whose kernels wait for each other, so hold one of these while launching them.
#[derive(Debug)]
#[must_use = "frees are held off only while the guard lives"]
pub struct FreeGuard(Device, ThreadId);

#[derive(Default)]
pub(crate) struct Frees {
    counts: Mutex<rank::Leaf, Counts>,
    changed: Condvar,
}

#[derive(Default)]
struct Counts {
    /// The thread that took each guard.
    guards: Vec<ThreadId>,
    under_way: usize,
}

impl Device {
    /// Waits for frees that are under way, then holds off others. Guards may overlap.
    ///
    /// No free blocks on a guard: it fails with [`ErrorKind::HeldOff`], or stays deferred.
    pub fn hold_off_frees(&self) -> FreeGuard {
        let thread = std::thread::current().id();
        if !self.origin().is_forked() {
            let frees = &self.0.frees;
            let mut counts = frees.counts.lock();
            counts.guards.push(thread);
            drop(counts.wait_while(&frees.changed, Duration::MAX, |counts| counts.under_way > 0));
        }
        FreeGuard(self.clone(), thread)
    }

    /// Waits for at most `timeout` until no [`FreeGuard`] is alive, and says whether none is.
    /// It does not wait if this thread took one of them.
    pub fn frees_are_allowed_within(&self, timeout: Duration) -> bool {
        if self.origin().is_forked() {
            return false;
        }
        let (frees, thread) = (&self.0.frees, std::thread::current().id());
        let only_others =
            |counts: &mut Counts| !counts.guards.is_empty() && !counts.guards.contains(&thread);
        frees.counts.lock().wait_while(&frees.changed, timeout, only_others).0.guards.is_empty()
    }

    /// Whether a [`FreeGuard`] is alive.
    pub fn frees_are_held_off(&self) -> bool {
        !self.frees_are_allowed_within(Duration::ZERO)
    }
}

impl Frees {
    pub fn unless_held_off(&self, free: impl FnOnce() -> Result<()>) -> Result<()> {
        {
            let mut counts = self.counts.lock();
            if !counts.guards.is_empty() {
                return Err(Error::new(ErrorKind::HeldOff, "frees are held off by a guard"));
            }
            counts.under_way += 1;
        }
        let outcome = free();
        self.counts.lock().under_way -= 1;
        self.changed.notify_all();
        outcome
    }
}

impl Drop for FreeGuard {
    fn drop(&mut self) {
        if !self.0.origin().is_forked() {
            let frees = &self.0.0.frees;
            let guards = &mut frees.counts.lock().guards;
            if let Some(index) = guards.iter().position(|&thread| thread == self.1) {
                guards.swap_remove(index);
            }
            frees.changed.notify_all();
        }
    }
}
