//! The calling thread, looked up once for several uses.

use std::marker::PhantomData;

use super::thread::{self, ThreadSlot};

/// The calling thread. It can neither leave the thread nor outlive the call that found it.
#[derive(Clone, Copy, Debug)]
pub struct CurrentThread<'a> {
    pub(super) slot: Option<&'static ThreadSlot>,
    _scope: PhantomData<&'a *const ()>,
}

impl CurrentThread<'_> {
    /// Looks it up in the way that is quickest in a program.
    #[inline(always)]
    pub fn with<T>(body: impl FnOnce(CurrentThread<'_>) -> T) -> T {
        body(CurrentThread { slot: thread::current_slot(), _scope: PhantomData })
    }

    /// Looks it up in the way that is quickest in a shared library, and gives it an index.
    #[inline(always)]
    pub fn with_index<T>(body: impl FnOnce(CurrentThread<'_>) -> T) -> T {
        body(CurrentThread { slot: thread::slot_by_thread_pointer(), _scope: PhantomData })
    }

    /// A small number that no other live thread has, or `usize::MAX` if it has none.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.slot.map_or(usize::MAX, ThreadSlot::index)
    }
}

/// The calling thread's [index](CurrentThread::index).
pub fn thread_index() -> usize {
    CurrentThread::with_index(|thread| thread.index())
}
