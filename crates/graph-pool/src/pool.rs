//! Memory for one or more graphs.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use device_cache::graphs::PoolStats;
use device_cache::graphs::internal::{Event, GroupMember};
use device_cache::{DeviceCache, Result};
use gpu_sys::DevicePtr;
use vramp_pages::Supply;
use vramp_placement::policy::Cutting;

use crate::internals::INTERNALS;
use crate::memory::{Arena, PoolRef};

/// Memory for one or more graphs. Clones are cheap and share it, and it may be dropped before them.
///
/// Graphs that share a pool share their scratch, so together they need about as much as the
/// largest. Their launches never overlap, and one may [overwrite](Self::aliased_buffers) another's
/// output.
#[derive(Clone)]
pub struct GraphPool(pub(crate) Arc<Handle>);

/// All clones together are one user of the pool.
pub(crate) struct Handle {
    pub user: PoolRef,
    pub cache: DeviceCache,
}

/// A live buffer whose bytes some graph also uses for something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Aliased {
    /// Its first address.
    pub ptr: DevicePtr,
    /// The bytes asked for.
    pub len: usize,
    /// Where it was allocated.
    pub location: &'static Location<'static>,
}

impl GraphPool {
    /// A pool under the cache's limit. It reserves nothing until a capture allocates.
    pub fn new(cache: &DeviceCache) -> Result<Self> {
        Self::with_segments(cache, None)
    }

    /// The same, but any `segments` say how it gets and cuts its memory, in place of the cache's settings.
    pub(crate) fn with_segments(
        cache: &DeviceCache,
        segments: Option<(Supply, Cutting)>,
    ) -> Result<Self> {
        cache.check_not_forked()?;
        let arena = Arena::new(cache, segments);
        let user = arena.add_user(&mut arena.state(), None);
        Ok(Self(Arc::new(Handle { user, cache: cache.clone() })))
    }

    /// The present figures. [`DeviceCache::private_pools`] has them after the last clone has gone.
    /// In a forked child they are all zero.
    pub fn stats(&self) -> PoolStats {
        self.0.cache.check_not_forked().map(|()| self.arena().stats()).unwrap_or_default()
    }

    /// Returns the memory that no buffer, graph or saved layout uses, and says how many bytes that
    /// was. It waits as [`DeviceCache::trim`] does, which covers this pool too.
    pub fn trim(&self) -> Result<usize> {
        self.0.cache.check_not_forked()?;
        let (arena, parent, before) =
            (self.arena(), INTERNALS.pool(&self.0.cache), self.stats().reserved_bytes);
        arena.emit(Event::Trimmed);
        let deadline = parent.deadline();
        parent.release_deferred(deadline)?;
        arena.trim(deadline)?;
        Ok(before.saturating_sub(self.stats().reserved_bytes))
    }

    /// The live buffers whose bytes were scratch before they were allocated, in a graph that is
    /// still alive. A launch of that graph overwrites them.
    ///
    /// That is harmless for an output which is read before such a launch. A buffer whose contents
    /// must last is allocated in [`persistent`](crate::persistent), or before the capture.
    pub fn aliased_buffers(&self) -> Vec<Aliased> {
        if self.0.cache.check_not_forked().is_err() {
            return Vec::new();
        }
        let state = self.arena().state();
        (state.live.values())
            .filter(|block| block.overlaps.iter().any(|graph| state.users.contains_key(graph)))
            .map(|block| Aliased { ptr: block.place.ptr, len: block.len, location: block.location })
            .collect()
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.0.user.arena
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GraphPool").field(&self.arena().membership.id).finish()
    }
}
