//! Threads as loom models them.

use loom::sync::atomic::AtomicUsize;

#[derive(Debug, Default)]
pub(super) struct ThreadSlot {
    pub inside: AtomicUsize,
}

loom::thread_local! {
    static SLOT: &'static ThreadSlot = Box::leak(Box::default());
}

/// The models count nothing by thread.
pub fn thread_index() -> usize {
    usize::MAX
}

pub(super) fn current_slot() -> Option<&'static ThreadSlot> {
    SLOT.try_with(|slot| *slot).ok()
}
