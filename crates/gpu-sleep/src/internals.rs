//! This crate's key to the inside of the cache.

use device_cache::graphs::internal::Internals;

// SAFETY: this crate is released together with the cache, and keeps what it gets to itself.
pub(crate) const INTERNALS: Internals = unsafe { Internals::new() };
