//! The last resort when queued work can be neither ordered nor waited for.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Device, Error, ErrorKind, Result, Stream};

/// How many pieces of such work there have been since the device was last seen idle.
#[derive(Default)]
pub(crate) struct UnorderedWork(AtomicU64);

impl Stream {
    /// Waits for queued work that other streams could not be made to wait for.
    ///
    /// If that fails too, the device refuses to queue work or to tell of its end until it is idle.
    /// It runs no deferred release, so the caller may hold locks.
    pub fn finish_unordered(&self) -> Result<()> {
        let device = self.device();
        self.synchronize().or_else(|_| device.wait_until_idle()).inspect_err(|_| {
            // Captured work has not run, and the failed wait leaves no graph.
            if self.is_capturing() != Ok(true) {
                device.0.unordered.0.fetch_add(1, Ordering::AcqRel);
            }
        })
    }
}

impl Device {
    #[inline(always)]
    pub(crate) fn check_ordered(&self) -> Result<()> {
        match self.0.unordered.0.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => self.refuse_unless_idle(),
        }
    }

    #[cold]
    fn refuse_unless_idle(&self) -> Result<()> {
        let why = "earlier work could be neither ordered nor waited for: synchronise the device";
        self.see_idle(|| self.is_idle())?.then_some(()).ok_or(Error::new(ErrorKind::Other, why))
    }

    /// Forgets the unordered work from before a `wait` that says that the device was idle.
    pub(crate) fn see_idle(&self, wait: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let count = &self.0.unordered.0;
        let (before, is_idle) = (count.load(Ordering::Acquire), wait()?);
        if is_idle {
            let _ = count.compare_exchange(before, 0, Ordering::AcqRel, Ordering::Acquire);
        }
        Ok(is_idle)
    }
}
