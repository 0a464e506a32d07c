//! Telling other code when a cache gets or returns memory.

use std::fmt;

use gpu_sys::DevicePtr;

use crate::stats::PoolId;

/// Is told of the pages or segments of a pool, and of the graph pools made from it.
///
/// All but `missed` run under the pool's lock. They must not call the cache, or panic.
pub trait Watcher: Send + Sync {
    /// Memory has been got from the driver.
    fn reserved(&self, _reservation: &Reservation) {}
    /// It is about to be returned, and is still there.
    fn releasing(&self, _reservation: &Reservation) {}
    /// It has been returned.
    fn released(&self, _reservation: &Reservation) {}
    /// A sleeping page has lost its addresses too. Its memory was `released` when it went to sleep.
    fn forgotten(&self, _reservation: &Reservation) {}
    /// A request has found no room at hand. No lock is held, and buffers that this drops may serve it.
    fn missed(&self) {}
}

/// One page or segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reservation {
    /// Its first address.
    pub ptr: DevicePtr,
    /// Its bytes.
    pub len: usize,
    /// Whether it was got for blocks of up to 1 MiB.
    pub is_for_small_blocks: bool,
    /// Whether it is a mapped page, and not a segment.
    pub is_mapped: bool,
    /// Whether its memory comes or goes by waking or sleeping, in which it keeps its addresses.
    pub is_by_sleep: bool,
    /// The graph pool that has it, if one does.
    pub private_pool: Option<PoolId>,
}

impl fmt::Debug for dyn Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watcher")
    }
}
