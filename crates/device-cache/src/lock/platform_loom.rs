//! The platform as loom models it. The two barriers together are a pair of full fences.

use std::sync::atomic::Ordering;

pub(super) use loom::cell::UnsafeCell;
pub(super) use loom::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use loom::sync::{Mutex, MutexGuard};

use super::biased::Seat;

pub(super) const FIRST_STREAK: u32 = 1;
pub(super) const LATER_STREAK: u32 = 1;

pub(super) const BACK_OFFS: u32 = 1;

pub(super) fn back_off(_round: u32) {}

pub(super) fn wait_while(is_inside: impl Fn() -> bool) {
    while is_inside() {
        loom::thread::yield_now();
    }
}

loom::thread_local! {
    static SEAT: &'static Seat = Box::leak(Box::default());
}

pub(super) fn current_seat() -> Option<&'static Seat> {
    SEAT.try_with(|seat| *seat).ok()
}

pub(super) fn take_seat() -> Option<&'static Seat> {
    current_seat()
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
