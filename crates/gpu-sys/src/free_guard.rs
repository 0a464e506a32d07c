//! Holding off the frees that wait for the whole device.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::{Device, Error, ErrorKind, Result, lock};

/// While it lives, this crate frees no plain memory on its device.
///
/// Such a free waits for all GPU work and stalls other threads' launches meanwhile. That deadlocks
/// a collective whose kernels wait for each other, so hold one of these while launching them.
#[derive(Debug)]
#[must_use = "frees are held off only while the guard lives"]
pub struct FreeGuard(Device);

#[derive(Default)]
pub(crate) struct Frees {
    counts: Mutex<Counts>,
    none_under_way: Condvar,
}

#[derive(Default)]
struct Counts {
    guards: usize,
    under_way: usize,
}

impl Device {
    /// Waits for frees that are under way, then holds off others. Guards may overlap.
    ///
    /// Nothing blocks on a guard: a free fails with [`ErrorKind::HeldOff`], or stays deferred.
    pub fn hold_off_frees(&self) -> FreeGuard {
        if !self.origin().is_forked() {
            let frees = self.frees();
            let mut counts = lock(&frees.counts);
            counts.guards += 1;
            let waited = frees.none_under_way.wait_while(counts, |counts| counts.under_way > 0);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
        FreeGuard(self.clone())
    }

    /// Whether a [`FreeGuard`] is alive.
    pub fn frees_are_held_off(&self) -> bool {
        !self.origin().is_forked() && lock(&self.frees().counts).guards > 0
    }
}

impl Frees {
    pub fn unless_held_off(&self, free: impl FnOnce() -> Result<()>) -> Result<()> {
        {
            let mut counts = lock(&self.counts);
            if counts.guards > 0 {
                return Err(Error::new(ErrorKind::HeldOff, "frees are held off by a guard"));
            }
            counts.under_way += 1;
        }
        let outcome = free();
        lock(&self.counts).under_way -= 1;
        self.none_under_way.notify_all();
        outcome
    }
}

impl Drop for FreeGuard {
    fn drop(&mut self) {
        if !self.0.origin().is_forked() {
            lock(&self.0.frees().counts).guards -= 1;
        }
    }
}
