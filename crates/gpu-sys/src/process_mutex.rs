//! A mutex for a `static`, which a fork cannot leave locked.

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::Origin;
use crate::lock::rank::Rank;
use crate::lock::{Mutex, MutexGuard};

/// A mutex of rank `R`, of which each process has its own, with the default value at first.
///
/// A forked child has none of its parent's other threads, so it would wait for ever for a lock that
/// one of them held. It gets a new mutex here, and never reads the parent's value.
#[derive(Debug)]
pub struct ProcessMutex<R, T>(AtomicPtr<Own<R, T>>, PhantomData<Mutex<R, T>>);

#[derive(Debug)]
struct Own<R, T> {
    origin: Origin,
    mutex: Mutex<R, T>,
}

impl<R: Rank, T: Default> ProcessMutex<R, T> {
    /// Allocates nothing until it is first locked.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// Waits for this process's lock.
    #[track_caller]
    pub fn lock(&'static self) -> MutexGuard<'static, R, T> {
        loop {
            let present = self.0.load(Acquire);
            // SAFETY: it is null or from `Box::into_raw`, and what was stored is never freed.
            if let Some(own) = unsafe { present.as_ref() }.filter(|it| !it.origin.is_forked()) {
                return own.mutex.lock();
            }
            let new =
                Box::into_raw(Box::new(Own { origin: Origin::here(), mutex: Mutex::default() }));
            if self.0.compare_exchange(present, new, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::lock::rank::Leaf;

    #[test]
    fn a_child_gets_a_new_one_while_another_thread_holds_its_parents() {
        static VALUE: ProcessMutex<Leaf, u32> = ProcessMutex::new();
        let (barrier, mut status) = (Barrier::new(2), -1);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut value = VALUE.lock();
                *value = 7;
                barrier.wait();
                barrier.wait();
            });
            barrier.wait();
            // SAFETY: the child only takes the lock and ends.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(10);
                    libc::_exit(*VALUE.lock() as i32);
                }
                libc::waitpid(child, &mut status, 0);
            }
            barrier.wait();
        });
        assert_eq!((status, *VALUE.lock()), (0, 7));
    }
}
