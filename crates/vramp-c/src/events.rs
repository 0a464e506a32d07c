//! The callbacks that a framework sets.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::handles::{CUstream, PoolId};

/// What has happened. Later versions may add actions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum Action {
    /// A block has been allocated.
    Allocated = 0,
    /// It is being freed.
    Freed = 1,
    /// No recorded stream uses it any more, and it is about to be reused.
    Recycled = 2,
    /// A page or segment has been got. A lock is held.
    Reserved = 3,
    /// It has been returned. A lock is held.
    Released = 4,
    /// It is about to be returned, and is still there. A lock is held.
    Releasing = 5,
}

/// One change to a device's memory. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct Event {
    /// What has happened.
    pub action: Action,
    /// The device's ordinal.
    pub device: c_int,
    /// The first address.
    pub ptr: *mut c_void,
    /// The bytes that were asked for, or those of the page.
    pub size: usize,
    /// The stream that it was allocated on. It may have been destroyed.
    pub stream: CUstream,
    /// The pool, or zeros for the cache.
    pub pool: PoolId,
    /// Whether it is about a mapped page, and not a block or a segment.
    pub is_page: bool,
}

/// Is told of each event, on the thread that causes it. While a lock is held it must not call this
/// library, or wait for a thread that does.
pub type Observer = Option<unsafe extern "C" fn(event: *const Event)>;

/// Is called, with no lock held, before the cache looks beyond a stream's own idle memory. It may
/// free blocks.
pub type Reclaimer = Option<unsafe extern "C" fn(device: c_int)>;

static OBSERVER: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static RECLAIMER: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) fn set_observer(observer: Observer) {
    OBSERVER.store(observer.map_or(std::ptr::null_mut(), |it| it as _), Ordering::Release);
}

pub(crate) fn set_reclaimer(reclaimer: Reclaimer) {
    RECLAIMER.store(reclaimer.map_or(std::ptr::null_mut(), |it| it as _), Ordering::Release);
}

#[inline(always)]
pub(crate) fn are_observed() -> bool {
    !OBSERVER.load(Ordering::Relaxed).is_null()
}

pub(crate) fn tell(event: impl FnOnce() -> Event) {
    // SAFETY: only an `Observer` is stored there, and whoever set it vouches for it.
    unsafe {
        if let Some(observer) =
            std::mem::transmute::<*mut (), Observer>(OBSERVER.load(Ordering::Acquire))
        {
            observer(&event());
        }
    }
}

pub(crate) fn reclaim(device: c_int) {
    // SAFETY: only a `Reclaimer` is stored there, and whoever set it vouches for it.
    unsafe {
        if let Some(reclaimer) =
            std::mem::transmute::<*mut (), Reclaimer>(RECLAIMER.load(Ordering::Acquire))
        {
            reclaimer(device);
        }
    }
}
