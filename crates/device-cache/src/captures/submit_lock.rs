//! Keeping other threads out of a sequence of driver calls that orders two streams.
//!
//! A graph launch or a copy across streams is three steps. Say a copy on stream A reads a buffer of
//! stream B: A waits for B, A copies, and B waits for A. If another thread queued a fill of that
//! buffer on B between the first step and the last, the fill would race with the copy. And if B
//! joined a capture there, the last step would break that capture.

use std::sync::Weak;

use gpu_sys::lock::{Mutex, ReadGuard, RwLock, WriteGuard, rank};

/// Something that queues work without the [`SubmitLock`] for as long as nobody has held that alone.
pub trait UnlockedLauncher: Send + Sync {
    /// Waits for a launch that is under way, and makes the next one take the lock.
    fn require_lock(&self);
}

/// One device's lock around queueing work on buffers. It is held for a few driver calls.
#[derive(Debug, Default)]
pub struct SubmitLock {
    lock: RwLock<rank::Submit>,
    launchers: Mutex<rank::Leaf, Vec<Weak<dyn UnlockedLauncher>>>,
}

impl SubmitLock {
    /// For work that is one step on one stream.
    pub fn shared(&self) -> ReadGuard<'_, rank::Submit> {
        self.lock.read()
    }

    /// For several steps, and for ending a capture. It keeps out all other holders, and all launches.
    pub fn exclusive(&self) -> WriteGuard<'_, rank::Submit> {
        let guard = self.lock.write();
        let launchers = std::mem::take(&mut *self.launchers.lock());
        launchers.iter().filter_map(Weak::upgrade).for_each(|launcher| launcher.require_lock());
        guard
    }

    /// Lets `launcher` do without the lock until its next exclusive holder. The caller shares it now.
    pub fn exempt(&self, launcher: Weak<dyn UnlockedLauncher>) {
        let mut launchers = self.launchers.lock();
        launchers.retain(|it| it.strong_count() > 0);
        launchers.push(launcher);
    }
}
