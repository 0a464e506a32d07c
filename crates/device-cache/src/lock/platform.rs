//! What the biased lock needs from the system: barriers, and a seat for each thread.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::thread::yield_now;
use std::time::{Duration, Instant};

pub(super) use std::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use std::sync::{Mutex, MutexGuard};

use rustix::thread::MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
use rustix::thread::membarrier;

use super::biased::Seat;

/// Turns in a row that make a thread the favourite of a lock that never lost one.
pub(super) const FIRST_STREAK: u32 = 16;
/// The same afterwards. It spreads the microseconds of a barrier over enough calls.
pub(super) const LATER_STREAK: u32 = 1024;

/// How often a thread backs off before it sleeps on the mutex.
pub(super) const BACK_OFFS: u32 = 12;

/// Waits for about a microsecond in the first round, and some tens in the last.
pub(super) fn back_off(round: u32) {
    (0..32 << round.min(5)).for_each(|_| std::hint::spin_loop());
    if round >= 5 {
        // The holder may be waiting for this CPU.
        yield_now();
    }
}

/// Waits for a thread that leaves the lock with a plain store, and so wakes nobody. It is usually
/// out within nanoseconds, but may be in `cuGraphLaunch` or waiting for the recorder's disk.
pub(super) fn wait_while(is_inside: impl Fn() -> bool) {
    let (start, mut rounds) = (Instant::now(), 0..BACK_OFFS);
    while is_inside() {
        match rounds.next() {
            Some(round) => back_off(round),
            None => std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(1))),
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

/// Seats of ended threads. The next holder of one inherits its favours, which is harmless.
static VACANT_SEATS: Mutex<Vec<&'static Seat>> = Mutex::new(Vec::new());

struct VacateOnExit;

/// In a forked child the list may be locked for good, so it is never waited for.
impl Drop for VacateOnExit {
    fn drop(&mut self) {
        let seat = SEAT.take();
        VACANT_SEATS.try_lock().into_iter().for_each(|mut seats| seats.extend(seat));
    }
}

thread_local! {
    /// It has no destructor, so reading it is one load.
    static SEAT: Cell<Option<&'static Seat>> = const { Cell::new(None) };
    static VACATE_ON_EXIT: VacateOnExit = const { VacateOnExit };
}

#[inline(always)]
pub(super) fn current_seat() -> Option<&'static Seat> {
    SEAT.get()
}

/// The thread's seat, made on first use. A thread that is ending gets none.
pub(super) fn take_seat() -> Option<&'static Seat> {
    if SEAT.get().is_none() && VACATE_ON_EXIT.try_with(|_| ()).is_ok() {
        let vacant = VACANT_SEATS.try_lock().ok().and_then(|mut seats| seats.pop());
        SEAT.set(Some(vacant.unwrap_or_else(|| Box::leak(Box::default()))));
    }
    SEAT.get()
}

/// Acts as a full fence against a `heavy_barrier` on another thread.
#[inline(always)]
pub(super) fn light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

static BARRIER_WITHDRAWN: AtomicBool = AtomicBool::new(false);

/// Where the kernel or a sandbox refuses the barrier, the lock stays a plain mutex.
pub(super) fn has_heavy_barrier() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| {
        membarrier(RegisterPrivateExpedited).and_then(|()| membarrier(PrivateExpedited)).is_ok()
    }) && !BARRIER_WITHDRAWN.load(Ordering::Relaxed)
}

pub(super) fn heavy_barrier() {
    if membarrier(PrivateExpedited).is_err() {
        // A sandbox has closed since the registration. No new favour is granted, and this one ends
        // by outwaiting the other CPU's store buffer, which drains in well under a microsecond.
        BARRIER_WITHDRAWN.store(true, Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(20));
    }
}
