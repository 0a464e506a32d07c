//! A lock that costs its usual holder no atomic read-modify-write.
//!
//! An uncontended mutex costs more than the rest of a cache hit. So after a thread has taken this
//! lock many times in a row, the lock is *biased* towards it. That thread, the owner, then enters by
//! writing the lock's address to its [`ThreadSlot`] with a plain store, and checking that it is still
//! the owner. Any other thread takes the mutex, *revokes* the bias, and has the kernel run a memory
//! barrier on every thread of the process (`membarrier`). After that barrier, either it sees the
//! owner's store and waits, or the owner sees that the bias is gone.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, TryLockError};

use super::current::CurrentThread;
use super::platform::{self, AtomicPtr, AtomicUsize, Mutex, MutexGuard, UnsafeCell};
use super::rank::{Held, Rank};
use super::thread::{ThreadSlot, current_slot, take_slot};

/// How many times in a row one thread has taken the mutex.
#[derive(Debug)]
struct Streak {
    thread: usize,
    length: u32,
    needed: u32,
}

/// A lock of rank `R` that is cheap for a thread that takes it many times in a row.
#[derive(Debug)]
pub struct BiasedLock<R, T> {
    owner: AtomicPtr<ThreadSlot>,
    value: UnsafeCell<T>,
    streak: Mutex<Streak>,
    /// Threads that want the mutex. A bias would be revoked as soon as one of them got it.
    waiters: AtomicUsize,
    rank: PhantomData<R>,
}

// SAFETY: `with` hands the value to one thread at a time.
unsafe impl<R, T: Send> Sync for BiasedLock<R, T> {}

struct Leave<'a>(&'a ThreadSlot);

impl Drop for Leave<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inside.store(0, Release);
    }
}

impl<R: Rank, T> BiasedLock<R, T> {
    /// Locks up `value`.
    pub fn new(value: T) -> Self {
        // Its first call can take milliseconds, which should not fall on an allocation.
        platform::has_heavy_barrier();
        Self {
            owner: AtomicPtr::default(),
            value: UnsafeCell::new(value),
            streak: Mutex::new(Streak { thread: 0, length: 0, needed: platform::FIRST_STREAK }),
            waiters: AtomicUsize::new(0),
            rank: PhantomData,
        }
    }

    /// Runs `body` with the value to itself. Calling this again from `body` panics or deadlocks.
    #[inline(always)]
    #[track_caller]
    pub fn with<U>(&self, body: impl FnOnce(&mut T) -> U) -> U {
        CurrentThread::with(
            #[inline(always)]
            |thread| self.with_as(thread, body),
        )
    }

    /// The same, for a caller that has looked its thread up.
    #[inline(always)]
    pub fn with_as<U>(&self, thread: CurrentThread<'_>, body: impl FnOnce(&mut T) -> U) -> U {
        let _held = Held::<R>::new(false);
        match self.enter_as_owner(thread) {
            // SAFETY: whoever revokes the bias waits for `_leave`.
            Some(_leave) => self.value.with_mut(
                #[inline(always)]
                |value| body(unsafe { &mut *value }),
            ),
            None => self.with_mutex(body),
        }
    }

    #[cold]
    #[inline(never)]
    fn with_mutex<U>(&self, body: impl FnOnce(&mut T) -> U) -> U {
        let streak = self.enter_by_mutex();
        // SAFETY: the mutex is held, there is no owner, and the last one has left.
        let result = self.value.with_mut(|value| body(unsafe { &mut *value }));
        self.leave_mutex(streak);
        result
    }

    /// As [`with_as`](Self::with_as), for a `body` that moves a large value in or out. That one passes its
    /// closure to a cold function, which keeps all that it captures in memory on the hot path too.
    #[inline(always)]
    #[track_caller]
    pub fn with_inlined<U>(&self, thread: CurrentThread<'_>, body: impl FnOnce(&mut T) -> U) -> U {
        let _held = Held::<R>::new(false);
        let entry = match self.enter_as_owner(thread) {
            Some(leave) => Ok(leave),
            None => Err(self.enter_by_mutex()),
        };
        // SAFETY: as in `with` and `with_mutex`.
        let result = self.value.with_mut(
            #[inline(always)]
            |value| body(unsafe { &mut *value }),
        );
        match entry {
            Ok(leave) => drop(leave),
            Err(streak) => self.leave_mutex(streak),
        }
        result
    }

    #[inline(always)]
    fn enter_as_owner(&self, thread: CurrentThread<'_>) -> Option<Leave<'static>> {
        let slot = thread.slot?;
        if !self.is_owner(slot) || slot.inside.load(Relaxed) != 0 {
            return None;
        }
        slot.inside.store(self.address(), Release);
        let leave = Leave(slot);
        platform::light_barrier();
        self.is_owner(slot).then_some(leave)
    }

    #[cold]
    #[inline(never)]
    fn enter_by_mutex(&self) -> MutexGuard<'_, Streak> {
        let mut streak = self.try_mutex().unwrap_or_else(|| self.wait_for_mutex());
        if self.revoke_bias() {
            streak.needed = platform::LATER_STREAK;
        }
        streak
    }

    #[cold]
    #[inline(never)]
    fn leave_mutex(&self, mut streak: MutexGuard<'_, Streak>) {
        let slot = take_slot();
        let thread = slot.map_or(0, |slot| std::ptr::from_ref(slot).addr());
        streak.length = if streak.thread == thread { streak.length.saturating_add(1) } else { 1 };
        streak.thread = thread;
        if let Some(slot) = slot
            && streak.length >= streak.needed
            && self.waiters.load(Relaxed) == 0
            && platform::has_heavy_barrier()
        {
            self.owner.store(std::ptr::from_ref(slot).cast_mut(), Release);
        }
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
        let streak = platform::retry_briefly(|| self.try_mutex())
            .unwrap_or_else(|| self.streak.lock().unwrap_or_else(PoisonError::into_inner));
        self.waiters.fetch_sub(1, Relaxed);
        streak
    }

    /// Says whether another thread had to be stopped. The caller holds the mutex.
    #[inline]
    fn revoke_bias(&self) -> bool {
        // SAFETY: slots are never freed.
        let Some(owner) = (unsafe { self.owner.load(Relaxed).as_ref() }) else { return false };
        let is_inside = || owner.inside.load(Acquire) == self.address();
        let is_own = current_slot().is_some_and(|slot| std::ptr::eq(slot, owner));
        assert!(!(is_own && is_inside()), "the lock is already held by this thread");
        self.owner.store(std::ptr::null_mut(), Relaxed);
        if !is_own {
            platform::heavy_barrier();
            platform::wait_while(is_inside);
        }
        !is_own
    }

    #[inline(always)]
    fn is_owner(&self, slot: &ThreadSlot) -> bool {
        std::ptr::eq(self.owner.load(Acquire), slot)
    }

    #[inline(always)]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl<R: Rank, T: Default> Default for BiasedLock<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

#[cfg(all(test, not(vramp_loom)))]
mod tests {
    use super::*;
    use crate::lock::rank::{Leaf, Shard};

    #[test]
    fn a_panic_leaves_it_usable() {
        let lock = BiasedLock::<Leaf, _>::new(7);
        let panic = std::panic::AssertUnwindSafe(|| lock.with(|_| panic!("as planned")));
        assert!(std::panic::catch_unwind(panic).is_err());
        assert_eq!(lock.with(|value| *value), 7);
        assert!(lock.try_mutex().is_some());
    }

    #[test]
    fn waiting_for_a_slow_owner_asks_seldom() {
        let (start, asked) = (std::time::Instant::now(), std::cell::Cell::new(0));
        platform::wait_while(|| {
            asked.set(asked.get() + 1);
            start.elapsed().as_millis() < 100
        });
        assert!(asked.get() < 1000, "{asked:?}");
    }

    #[test]
    fn no_update_is_lost_while_the_bias_changes_hands() {
        let lock = BiasedLock::<Leaf, _>::new(0_u64);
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
    fn an_owner_may_hold_two_locks_but_not_one_twice() {
        let (outer, inner) = (BiasedLock::<Shard, _>::new(0), BiasedLock::<Leaf, _>::new(0));
        for _ in 0..100 {
            outer.with(|outer| inner.with(|inner| *inner += 1 + *outer));
        }
        assert_eq!(inner.with(|inner| *inner), 100);
        // Without the barrier there is no owner, and the mutex would deadlock instead.
        if platform::has_heavy_barrier() {
            let twice = std::panic::AssertUnwindSafe(|| outer.with(|_| outer.with(|_| ())));
            assert!(std::panic::catch_unwind(twice).is_err());
        }
    }
}
