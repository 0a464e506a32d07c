//! A lock that costs its usual holder no atomic read-modify-write.
//!
//! An uncontended mutex costs more than the rest of a cache hit. So a thread that takes this lock
//! many times in a row becomes its *favourite*, and from then on enters by announcing itself with
//! a plain store and checking that it is still the favourite. Any other thread takes the mutex,
//! ends the favour, and makes the kernel run a memory barrier on every thread of the process.
//! After that barrier, either it sees the announcement and waits, or the favourite sees the change.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, TryLockError};

use super::platform::{self, AtomicPtr, AtomicUsize, Mutex, MutexGuard, UnsafeCell};

/// A thread's announcement: the address of the lock that it is in by favour, or zero.
///
/// Only its thread writes it, and it is never freed.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct Seat(AtomicUsize);

#[derive(Debug)]
struct Streak {
    seat: usize,
    length: u32,
    needed: u32,
}

/// A lock that is cheap for a thread that takes it many times in a row.
#[derive(Debug)]
pub struct BiasedLock<T> {
    favourite: AtomicPtr<Seat>,
    streak: Mutex<Streak>,
    /// Threads that want the mutex. A favour would end as soon as one of them got it.
    waiters: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: `with` hands the value to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

struct Leave<'a>(&'a Seat);

impl Drop for Leave<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(0, Release);
    }
}

impl<T> BiasedLock<T> {
    /// Locks up `value`.
    pub fn new(value: T) -> Self {
        // Its first call can take milliseconds, which should not fall on an allocation.
        platform::has_heavy_barrier();
        Self {
            favourite: AtomicPtr::default(),
            streak: Mutex::new(Streak { seat: 0, length: 0, needed: platform::FIRST_STREAK }),
            waiters: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Runs `body` with the value to itself. Calling this again from `body` panics or deadlocks.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        if let Some(seat) = platform::current_seat()
            && self.is_favourite(seat)
            && seat.0.load(Relaxed) == 0
        {
            seat.0.store(self.address(), Release);
            let _leave = Leave(seat);
            platform::light_barrier();
            if self.is_favourite(seat) {
                // SAFETY: whoever ends the favour now waits for `_leave` before it enters.
                return self.value.with_mut(
                    #[inline(always)]
                    |value| body(unsafe { &mut *value }),
                );
            }
        }
        self.with_mutex(body)
    }

    #[cold]
    #[inline(never)]
    fn with_mutex<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        let mut streak = self.try_mutex().unwrap_or_else(|| self.wait_for_mutex());
        let seat = platform::take_seat();
        if self.end_favour(seat) {
            streak.needed = platform::LATER_STREAK;
        }
        // SAFETY: the mutex is held, there is no favourite, and the last one has left.
        let result = self.value.with_mut(|value| body(unsafe { &mut *value }));

        let address = seat.map_or(0, |seat| std::ptr::from_ref(seat).addr());
        streak.length = if streak.seat == address { streak.length.saturating_add(1) } else { 1 };
        streak.seat = address;
        if let Some(seat) = seat
            && streak.length >= streak.needed
            && self.waiters.load(Relaxed) == 0
            && platform::has_heavy_barrier()
        {
            self.favourite.store(std::ptr::from_ref(seat).cast_mut(), Release);
        }
        result
    }

    /// A panic under the mutex poisons it for good, which must not make it look taken.
    fn try_mutex(&self) -> Option<MutexGuard<'_, Streak>> {
        match self.streak.try_lock() {
            Ok(streak) => Some(streak),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Backs off before it sleeps. The holder then makes many calls with its data in its own CPU's
    /// cache, where waking a sleeper would cost more than a hundred of them.
    #[cold]
    fn wait_for_mutex(&self) -> MutexGuard<'_, Streak> {
        self.waiters.fetch_add(1, Relaxed);
        let try_later = |round| {
            platform::back_off(round);
            self.try_mutex()
        };
        let streak = (0..platform::BACK_OFFS).find_map(try_later);
        let streak =
            streak.unwrap_or_else(|| self.streak.lock().unwrap_or_else(PoisonError::into_inner));
        self.waiters.fetch_sub(1, Relaxed);
        streak
    }

    /// Says whether another thread had to be stopped. The caller holds the mutex.
    #[inline]
    fn end_favour(&self, own_seat: Option<&Seat>) -> bool {
        // SAFETY: seats are never freed.
        let Some(favourite) = (unsafe { self.favourite.load(Relaxed).as_ref() }) else {
            return false;
        };
        let is_inside = || favourite.0.load(Acquire) == self.address();
        let is_own = own_seat.is_some_and(|seat| std::ptr::eq(seat, favourite));
        assert!(!(is_own && is_inside()), "the lock is already held by this thread");
        self.favourite.store(std::ptr::null_mut(), Relaxed);
        if !is_own {
            platform::heavy_barrier();
            platform::wait_while(is_inside);
        }
        !is_own
    }

    #[inline(always)]
    fn is_favourite(&self, seat: &Seat) -> bool {
        std::ptr::eq(self.favourite.load(Acquire), seat)
    }

    #[inline(always)]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

#[cfg(all(test, not(vramp_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_panic_leaves_it_usable() {
        let lock = BiasedLock::new(7);
        let panic = std::panic::AssertUnwindSafe(|| lock.with(|_| panic!("as planned")));
        assert!(std::panic::catch_unwind(panic).is_err());
        assert_eq!(lock.with(|value| *value), 7);
        assert!(lock.try_mutex().is_some());
    }

    #[test]
    fn waiting_for_a_slow_favourite_asks_seldom() {
        let (start, asked) = (std::time::Instant::now(), std::cell::Cell::new(0));
        platform::wait_while(|| {
            asked.set(asked.get() + 1);
            start.elapsed().as_millis() < 100
        });
        assert!(asked.get() < 1000, "{asked:?}");
    }

    #[test]
    fn no_update_is_lost_while_the_favour_changes_hands() {
        let lock = BiasedLock::new(0_u64);
        let add_one = || lock.with(|count| *count = std::hint::black_box(*count) + 1);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..100 {
                        (0..20_000).for_each(|_| add_one());
                        std::thread::sleep(std::time::Duration::from_micros(100));
                    }
                });
            }
        });
        assert_eq!(lock.with(|count| *count), 4 * 100 * 20_000);
    }

    #[test]
    fn a_favourite_may_hold_two_locks_but_not_one_twice() {
        let (outer, inner) = (BiasedLock::new(0), BiasedLock::new(0));
        for _ in 0..100 {
            outer.with(|outer| inner.with(|inner| *inner += 1 + *outer));
        }
        assert_eq!(inner.with(|inner| *inner), 100);
        // Without the barrier there is no favourite, and the mutex would deadlock instead.
        if platform::has_heavy_barrier() {
            let twice = std::panic::AssertUnwindSafe(|| outer.with(|_| outer.with(|_| ())));
            assert!(std::panic::catch_unwind(twice).is_err());
        }
    }
}
