//! Memory for one or more graphs.

use device_cache::graphs::PrivatePool;
use device_cache::{Buffer, DeviceCache};

use crate::{Aliased, Layout, PoolStats, Restored, Result};

/// Memory for one or more graphs. Clones are cheap and share it, and it may be dropped before them.
///
/// Graphs that share a pool share their scratch, so together they need about as much as the
/// largest. Their launches never overlap, and one may [overwrite](Self::aliased_buffers) another's
/// output.
#[derive(Clone, Debug)]
pub struct GraphPool(pub(crate) PrivatePool);

impl GraphPool {
    /// A pool under the cache's limit. It reserves nothing until a capture allocates.
    pub fn new(cache: &DeviceCache) -> Result<Self> {
        PrivatePool::new(cache).map(Self)
    }

    /// The present figures. [`DeviceCache::private_pools`] has them after the last clone has gone.
    pub fn stats(&self) -> PoolStats {
        self.0.stats()
    }

    /// Returns the memory that no buffer, graph or saved layout uses, and says how many bytes that
    /// was. It waits as [`DeviceCache::trim`] does, which covers this pool too.
    pub fn trim(&self) -> Result<usize> {
        self.0.trim()
    }

    /// The live buffers whose bytes were scratch before they were allocated, in a graph that is
    /// still alive. A launch of that graph overwrites them.
    ///
    /// That is harmless for an output which is read before such a launch. A buffer whose contents
    /// must last is allocated in [`persistent`](crate::persistent), or before the capture.
    pub fn aliased_buffers(&self) -> Vec<Aliased> {
        self.0.aliased_buffers()
    }

    /// Saves which blocks are live, but not their contents. It is refused during a capture.
    ///
    /// To capture another successor of a graph whose outputs have been dropped since, restore the
    /// layout from right after that graph: the new one then leaves those outputs alone.
    pub fn save_layout(&self) -> Result<Layout> {
        self.0.save_layout()
    }

    /// Makes a buffer, on its old stream, of each block of the layout that has no owner.
    ///
    /// Other live buffers stay. If one of them is in the way, nothing changes.
    pub fn restore_layout(&self, layout: &Layout) -> Result<Vec<Buffer>> {
        self.0.restore_layout(layout)
    }

    /// As [`restore_layout`](Self::restore_layout) for a program that uses
    /// [raw blocks](DeviceCache::raw_alloc). It first frees those of the pool that are not in the
    /// layout, and returns both lists of pointers.
    pub fn restore_raw_layout(&self, layout: &Layout) -> Result<Restored> {
        self.0.restore_raw_layout(layout)
    }
}
