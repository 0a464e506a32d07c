//! Waiting on the host for all of a device's work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::backend::Backend;
use crate::owned::{Handle, Owned};
use crate::{Device, ErrorKind, HostCaching, Result};

/// Numbers a device's waits, so that code which did not wait can tell that one has covered its work.
#[derive(Default)]
pub(crate) struct Waits {
    begun: AtomicU64,
    /// The highest number of a wait that has returned.
    finished: AtomicU64,
}

impl Waits {
    /// The number of the first wait that covers the work queued so far.
    pub fn next(&self) -> u64 {
        self.begun.load(SeqCst) + 1
    }

    pub fn has_finished(&self, number: u64) -> bool {
        self.finished.load(SeqCst) >= number
    }
}

impl Device {
    /// Waits for the work queued on all streams, dead ones too, and breaks no capture, announced or not.
    ///
    /// It frees a small allocation, since `cuMemFree` is the driver's only such wait. Other threads'
    /// launches stall meanwhile, so it fails with [`ErrorKind::HeldOff`] under a
    /// [`FreeGuard`](crate::FreeGuard). It makes no deferred release.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        let backend = self.backend()?;
        self.frees().unless_held_off(|| {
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
            self.count_wait(|| owned.release_by(free))
        })
    }

    /// Fails with [`ErrorKind::CaptureOpen`] during an announced capture.
    pub(crate) fn wait_until_idle(&self) -> Result<()> {
        let backend = self.backend()?;
        let _hold = self.hold_off_captures()?;
        match self.expects_hidden_captures() {
            true => self.wait_for_queued_work(),
            false => self.count_wait(|| backend.synchronize()),
        }
    }

    fn count_wait(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let number = self.waits().begun.fetch_add(1, SeqCst) + 1;
        self.see_idle(|| wait().map(|()| true))?;
        self.waits().finished.fetch_max(number, SeqCst);
        Ok(())
    }
}
