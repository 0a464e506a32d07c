//! The platform as loom models it. The two barriers together are a pair of full fences.

use std::sync::atomic::Ordering;

pub(super) use loom::cell::UnsafeCell;
pub(super) use loom::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use loom::sync::{Mutex, MutexGuard};

pub(super) const FIRST_STREAK: u32 = 1;
pub(super) const LATER_STREAK: u32 = 1;

#[derive(Debug, Default)]
pub(super) struct ThreadSlot {
    pub inside: AtomicUsize,
}

pub(super) fn retry_briefly<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    attempt()
}

pub(super) fn wait_while(is_inside: impl Fn() -> bool) {
    while is_inside() {
        loom::thread::yield_now();
    }
}

loom::thread_local! {
    static SLOT: &'static ThreadSlot = Box::leak(Box::default());
}

pub(super) fn current_slot() -> Option<&'static ThreadSlot> {
    SLOT.try_with(|slot| *slot).ok()
}

/// The models count nothing by thread.
pub fn thread_index() -> usize {
    usize::MAX
}

pub(super) fn take_slot() -> Option<&'static ThreadSlot> {
    current_slot()
}

pub(super) fn has_heavy_barrier() -> bool {
    true
}

pub(super) fn light_barrier() {
    loom::sync::atomic::fence(Ordering::SeqCst);
}

pub(super) fn heavy_barrier() {
    light_barrier();
}
