//! Locks. Under `--cfg vramp_loom`, loom's primitives replace those of the biased lock.

mod biased;
#[cfg(all(test, vramp_loom))]
mod model;
#[cfg_attr(vramp_loom, path = "platform_loom.rs")]
mod platform;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use biased::BiasedLock;

/// Ignores poisoning, because drops take these locks and must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
