//! A mutex and a readers-writer lock with a rank.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, PoisonError, TryLockError};
use std::time::Duration;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

use super::rank::{Held, Rank};

/// A mutex of rank `R`.
#[derive(Debug)]
pub struct Mutex<R, T>(std::sync::Mutex<T>, PhantomData<R>);

/// A readers-writer lock of rank `R`, whose readers share no cache line. It guards no data.
#[derive(Debug)]
pub struct RwLock<R>(ShardedLock<()>, PhantomData<R>);

/// Holds a lock of rank `R`, by the inner guard `G`.
#[derive(Debug)]
pub struct Guard<R: Rank, G>(G, Held<R>);

/// Holds a [`Mutex`].
pub type MutexGuard<'a, R, T> = Guard<R, std::sync::MutexGuard<'a, T>>;
/// Holds an [`RwLock`] beside other readers.
pub type ReadGuard<'a, R> = Guard<R, ShardedLockReadGuard<'a, ()>>;
/// Holds an [`RwLock`] alone.
pub type WriteGuard<'a, R> = Guard<R, ShardedLockWriteGuard<'a, ()>>;

impl<R: Rank, T> Mutex<R, T> {
    /// Locks up `value`. It is not `const`, because a `static` must be a
    /// [`ProcessMutex`](crate::ProcessMutex).
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value), PhantomData)
    }

    /// Waits for the lock.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, R, T> {
        let held = Held::new(false);
        Guard(self.0.lock().unwrap_or_else(PoisonError::into_inner), held)
    }

    /// `None` if some thread holds it.
    #[track_caller]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, R, T>> {
        let guard = match self.0.try_lock() {
            Err(TryLockError::WouldBlock) => return None,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Ok(guard) => guard,
        };
        Some(Guard(guard, Held::new(false)))
    }

    /// The value, which no other thread can be holding.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<R: Rank> RwLock<R> {
    /// Waits until there is no writer. A thread may read several locks of one rank, in address order.
    #[track_caller]
    pub fn read(&self) -> ReadGuard<'_, R> {
        let held = Held::new(true);
        Guard(self.0.read().unwrap_or_else(PoisonError::into_inner), held)
    }

    /// Waits until nobody else holds it.
    #[track_caller]
    pub fn write(&self) -> WriteGuard<'_, R> {
        let held = Held::new(false);
        Guard(self.0.write().unwrap_or_else(PoisonError::into_inner), held)
    }
}

impl<R: Rank, T> MutexGuard<'_, R, T> {
    /// As [`Condvar::wait_timeout`].
    pub fn wait_timeout(self, condvar: &Condvar, timeout: Duration) -> Self {
        let waited = condvar.wait_timeout(self.0, timeout);
        Guard(waited.unwrap_or_else(PoisonError::into_inner).0, self.1)
    }

    /// As [`Condvar::wait_timeout_while`]. Also says whether the time ran out.
    pub fn wait_while(
        self,
        condvar: &Condvar,
        timeout: Duration,
        must_wait: impl FnMut(&mut T) -> bool,
    ) -> (Self, bool) {
        let waited = condvar.wait_timeout_while(self.0, timeout, must_wait);
        let (guard, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        (Guard(guard, self.1), outcome.timed_out())
    }
}

impl<R: Rank, T: Default> Default for Mutex<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<R> Default for RwLock<R> {
    fn default() -> Self {
        Self(ShardedLock::default(), PhantomData)
    }
}

impl<R: Rank, G: Deref> Deref for Guard<R, G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.0
    }
}

impl<R: Rank, G: DerefMut> DerefMut for Guard<R, G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.0
    }
}

#[cfg(all(test, debug_assertions, not(vramp_loom)))]
mod tests {
    use super::*;
    use crate::lock::{BiasedLock, rank};

    #[test]
    fn guards_that_were_taken_in_order_may_be_dropped_in_any() {
        let (pool, leaf) = (Mutex::<rank::Pool, _>::new(1), Mutex::<rank::Leaf, _>::new(2));
        let (outer, inner) = (pool.lock(), leaf.lock());
        drop(outer);
        drop(inner);
        assert_eq!(*pool.lock() + *leaf.lock(), 3);
    }

    #[test]
    #[should_panic(expected = "a lock of rank Pool is taken while one of rank Shard is held")]
    fn the_wrong_order_panics_though_nothing_deadlocks() {
        let pool = Mutex::<rank::Pool, _>::new(());
        BiasedLock::<rank::Shard, _>::new(()).with(|()| drop(pool.lock()));
    }

    #[test]
    #[should_panic(expected = "rank HostCopies is taken while one of rank HostCopies")]
    fn only_readers_may_hold_two_locks_of_one_rank() {
        let locks: [RwLock<rank::HostCopies>; 3] = Default::default();
        let _first = locks[0].read();
        drop(locks[1].read());
        drop(locks[2].write());
    }
}
