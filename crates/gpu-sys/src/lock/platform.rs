//! What the biased lock needs from the system: barriers, and ways to wait.

use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::time::{Duration, Instant};

pub(super) use std::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use std::sync::{Mutex, MutexGuard};

use crossbeam_utils::Backoff;
use rustix::thread::MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
use rustix::thread::membarrier;

/// How often in a row a thread must take a lock to bias it, if no bias of it was ever revoked.
pub(super) const FIRST_STREAK: u32 = 16;
/// The same afterwards. It spreads the microseconds of a barrier over enough calls.
pub(super) const LATER_STREAK: u32 = 1024;

/// Calls `attempt` after pauses that grow from about a microsecond to some tens.
///
/// `Backoff` gives up much sooner. Most threads then sleep, each unlock has to wake one, and 16
/// threads on one stream make a third as many calls.
pub(super) fn retry_briefly<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    const ROUNDS: u32 = 12;
    const DOUBLINGS: u32 = 5;
    (0..ROUNDS).find_map(|round| {
        (0..32 << round.min(DOUBLINGS)).for_each(|_| std::hint::spin_loop());
        if round >= DOUBLINGS {
            // The holder may be waiting for this CPU.
            std::thread::yield_now();
        }
        attempt()
    })
}

/// Waits for a thread that leaves the lock with a plain store, and so wakes nobody. It is usually
/// out within nanoseconds, but may be in `cuGraphLaunch` or waiting for the recorder's disk.
pub(super) fn wait_while(is_inside: impl Fn() -> bool) {
    let (start, backoff) = (Instant::now(), Backoff::new());
    while is_inside() {
        match backoff.is_completed() {
            false => backoff.snooze(),
            true => std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(1))),
        }
    }
}

/// `std`'s cell, with the interface of loom's.
#[derive(Debug)]
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, body: impl FnOnce(*mut T) -> R) -> R {
        body(self.0.get())
    }
}

/// Acts as a full fence against a `heavy_barrier` on another thread.
#[inline(always)]
pub(super) fn light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

/// Where the kernel or a sandbox refuses the barrier, the lock stays a plain mutex.
pub(super) fn has_heavy_barrier() -> bool {
    // Registering takes milliseconds. A child that was forked meanwhile would wait on a `Once` for ever.
    if !IS_REGISTERED.load(Ordering::Acquire) {
        let outcome =
            membarrier(RegisterPrivateExpedited).and_then(|()| membarrier(PrivateExpedited));
        IS_REFUSED.fetch_or(outcome.is_err(), Ordering::SeqCst);
        IS_REGISTERED.store(true, Ordering::Release);
    }
    !IS_REFUSED.load(Ordering::Relaxed)
}

pub(super) fn heavy_barrier() {
    if membarrier(PrivateExpedited).is_err() {
        // A sandbox has closed since the registration. No lock is biased again, and this bias ends
        // by outwaiting the other CPU's store buffer, which drains in well under a microsecond.
        IS_REFUSED.store(true, Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(20));
    }
}
