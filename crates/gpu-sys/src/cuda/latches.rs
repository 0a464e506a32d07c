//! Holding a stream back with a callback.
//!
//! The callback gets a number and not a pointer. If a capture takes it, it runs at every launch.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use crate::backend::{Latch, poll_for};
use crate::lock::rank;
use crate::{Call, ProcessMutex, Result};

static QUEUED: ProcessMutex<rank::Leaf, BTreeMap<usize, Arc<Latch>>> = ProcessMutex::new();
static NEXT: AtomicUsize = AtomicUsize::new(1);

/// # Safety
/// `stream` must be live.
pub(super) unsafe fn hold(
    context: &Context,
    stream: sys::CUstream,
    latch: Arc<Latch>,
) -> Result<()> {
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    QUEUED.lock().insert(number, latch);
    let data = std::ptr::without_provenance_mut(number);
    // SAFETY: passed on to the caller.
    let launch = || unsafe { (cu().cuLaunchHostFunc)(stream, Some(wait), data) };
    context.call(Call::HoldStream, launch).inspect_err(|_| drop(QUEUED.lock().remove(&number)))
}

extern "C" fn wait(number: *mut c_void) {
    let Some(latch) = QUEUED.lock().remove(&number.addr()) else { return };
    let _ = poll_for(Duration::MAX, || Ok(latch.is_open()));
}
