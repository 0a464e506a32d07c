//! Waiting on the host for all of a device's work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::backend::{Backend, Handle};
use crate::device::Owned;
use crate::{Device, ErrorKind, HostCaching, Result};

/// Numbers a device's waits, so that code which did not wait can tell that one has covered its work.
#[derive(Default)]
pub(crate) struct Waits {
    begun: AtomicU64,
    /// The highest number of a wait that has returned.
    finished: AtomicU64,
    /// The same among those that began while no capture was announced.
    finished_outside_captures: AtomicU64,
}

/// The first wait for the whole device that covers the work which was queued at some moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FutureWait {
    number: u64,
    /// Whether a capture was open at that moment. A wait during it says nothing of captured work.
    is_from_capture: bool,
}

impl Device {
    pub(crate) fn next_wait(&self) -> FutureWait {
        let is_from_capture = self.has_open_capture();
        FutureWait { number: self.0.waits.begun.load(SeqCst) + 1, is_from_capture }
    }

    pub(crate) fn has_finished(&self, wait: FutureWait) -> bool {
        let Waits { finished, finished_outside_captures, .. } = &self.0.waits;
        let finished = if wait.is_from_capture { finished_outside_captures } else { finished };
        finished.load(SeqCst) >= wait.number
    }

    /// Waits for the work queued on all streams, dead ones too, and breaks no capture, announced or not.
    ///
    /// It frees a small allocation, since `cuMemFree` is the driver's only such wait. Other threads'
    /// launches stall meanwhile, so it fails with [`ErrorKind::HeldOff`] under a
    /// [`FreeGuard`](crate::FreeGuard). It makes no deferred release.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        let backend = self.backend()?;
        self.0.frees.unless_held_off(|| {
            let handle = match backend.alloc(1) {
                // `cuMemFreeHost` waits in the same way, and needs no room on a full device.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    Handle::Pinned(backend.alloc_pinned(1, HostCaching::Cached)?)
                }
                ptr => Handle::Plain(ptr?),
            };
            let mut owned = Owned::new(self, handle, None);
            // SAFETY: `owned` is the handle's only owner, and forgets it after a success.
            let free = |backend: &dyn Backend, handle| unsafe { backend.release(handle) };
            self.count_wait(|| owned.release_by(free).map(|()| true)).map(drop)
        })
    }

    /// Fails with [`ErrorKind::CaptureOpen`] during an announced capture.
    pub(crate) fn wait_until_idle(&self) -> Result<()> {
        let backend = self.backend()?;
        let _hold = self.hold_off_captures()?;
        match self.expects_hidden_captures() {
            true => self.wait_for_queued_work(),
            false => self.count_wait(|| backend.synchronize().map(|()| true)).map(drop),
        }
    }

    /// `wait` says whether all the work that was queued before it has finished.
    pub(super) fn count_wait(&self, wait: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let number = self.0.waits.begun.fetch_add(1, SeqCst) + 1;
        let is_outside_captures = !self.has_open_capture();
        if !self.see_idle(wait)? {
            return Ok(false);
        }
        self.0.waits.finished.fetch_max(number, SeqCst);
        if is_outside_captures {
            self.0.waits.finished_outside_captures.fetch_max(number, SeqCst);
        }
        Ok(true)
    }
}
