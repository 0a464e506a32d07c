//! Threads as loom models them.

use loom::sync::atomic::AtomicUsize;

#[derive(Debug, Default)]
pub(super) struct ThreadSlot {
    pub inside: AtomicUsize,
}

loom::thread_local! {
    static SLOT: &'static ThreadSlot = Box::leak(Box::default());
}

impl ThreadSlot {
    /// The models keep nothing by thread.
    pub fn index(&self) -> usize {
        usize::MAX
    }
}

pub(super) use {current_slot as slot_by_thread_pointer, current_slot as take_slot};

pub(super) fn current_slot() -> Option<&'static ThreadSlot> {
    SLOT.try_with(|slot| *slot).ok()
}
