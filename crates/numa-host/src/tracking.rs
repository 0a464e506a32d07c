//! Statistics, and reports of single buffers.

use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;

/// A cache's memory at one moment. Pinned bytes are live, pending or cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// All that is pinned, registered memory included.
    pub pinned_bytes: usize,
    /// The highest `pinned_bytes`.
    pub peak_pinned_bytes: usize,
    /// Held by buffers, with sizes rounded to 256 bytes, or to pages above 256 KiB.
    pub live_bytes: usize,
    /// Dropped, but not yet seen to be free of copies and graphs.
    pub pending_bytes: usize,
    /// Idle. A trim returns the registrations that hold nothing else.
    pub cached_bytes: usize,
    /// The ranges that are pinned, by the driver or by registration.
    pub registrations: usize,
    /// The buffers that were ever allocated or registered, apart from empty ones.
    pub allocations: u64,
    /// Those of them that have been dropped.
    pub frees: u64,
}

/// Is told of each of a cache's buffers, on every path: cached, raw, registered and staging.
///
/// Each `allocated` is followed by exactly one `freed`, which comes before the address is used
/// again. Both run on the caller's thread with no lock held. Empty buffers are not reported.
pub trait Observer: Send + Sync {
    /// A buffer has been made.
    fn allocated(&self, allocation: &Allocation);
    /// It has been dropped.
    fn freed(&self, allocation: &Allocation);
}

/// A buffer, as an [`Observer`] sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The address of its first byte.
    pub address: usize,
    /// The bytes asked for.
    pub len: usize,
    /// Whether the memory is the caller's own.
    pub is_registered: bool,
    /// Where it was asked for.
    pub caller: &'static Location<'static>,
}

/// Reports the free when it is dropped.
pub(crate) struct FreeReport {
    observer: Arc<dyn Observer>,
    allocation: Allocation,
}

impl FreeReport {
    pub fn new(observer: &Arc<dyn Observer>, allocation: Allocation) -> Self {
        Self { observer: observer.clone(), allocation }
    }
}

impl Drop for FreeReport {
    fn drop(&mut self) {
        if catch_unwind(AssertUnwindSafe(|| self.observer.freed(&self.allocation))).is_err() {
            tracing::warn!("an observer of pinned memory has panicked");
        }
    }
}
