//! The platform as loom models it. The two barriers together are a pair of full fences.

use std::sync::atomic::Ordering;

pub(super) use loom::cell::UnsafeCell;
pub(super) use loom::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use loom::sync::{Mutex, MutexGuard};

pub(super) const FIRST_STREAK: u32 = 1;
pub(super) const LATER_STREAK: u32 = 1;

pub(super) fn retry_briefly<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    attempt()
}

pub(super) fn wait_while(is_inside: impl Fn() -> bool) {
    while is_inside() {
        loom::thread::yield_now();
    }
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
