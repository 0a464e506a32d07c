//! The handle to a private pool, and its figures.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gpu_sys::DevicePtr;

use super::arena::User;
use super::{Arena, LaunchOrder};
use crate::backing::Gap;
use crate::record::Event;
use crate::{DeviceCache, Result};

/// Memory for graphs, whose blocks keep their addresses for as long as a graph may use them.
///
/// All clones together are one user of the pool.
#[derive(Clone)]
pub struct PrivatePool(Arc<Handle>);

struct Handle {
    user: User,
    cache: DeviceCache,
}

/// Tells a process's private pools apart. It is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PoolId(u64);

/// A private pool's figures at one moment. The pool is deleted when both `users` and
/// `driver_allocations` are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Which pool this is.
    pub id: PoolId,
    /// Its handle, saved layouts, open capture and graphs. A dropped graph counts until its last
    /// launch is seen to have finished.
    pub users: usize,
    /// Pages or segments got from the driver and not yet returned.
    pub driver_allocations: usize,
    /// Driver calls that got, mapped or returned memory or addresses.
    pub driver_calls: u64,
    /// Device memory held, in bytes.
    pub reserved_bytes: usize,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: usize,
    /// What live buffers occupy, in bytes.
    pub allocated_bytes: usize,
    /// The highest `allocated_bytes`.
    pub peak_allocated_bytes: usize,
    /// Live buffers, with those that only a graph keeps.
    pub live_buffers: usize,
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

impl PoolId {
    /// The number by which a [snapshot](crate::snapshot::PoolKind::Private) names the pool.
    pub fn get(self) -> u64 {
        self.0
    }

    pub(super) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl PrivatePool {
    /// A pool under the cache's limit, of pages if the cache uses those and else of segments. It
    /// reserves nothing until asked to.
    pub fn new(cache: &DeviceCache) -> Result<Self> {
        cache.check_not_forked()?;
        let arena = Arena::new(cache.pool());
        let user = arena.state().add_user(&arena, false);
        Ok(Self(Arc::new(Handle { user, cache: cache.clone() })))
    }

    /// The present figures. In a forked child they are all zero.
    pub fn stats(&self) -> PoolStats {
        self.cache().check_not_forked().map(|()| self.arena().stats()).unwrap_or_default()
    }

    /// As [`DeviceCache::trim`], for the memory that no buffer, graph or layout of this pool uses.
    pub fn trim(&self) -> Result<usize> {
        self.cache().check_not_forked()?;
        let (arena, before) = (self.arena(), self.arena().reserved());
        arena.note(|pool| Event::Trim { pool });
        let deadline = arena.parent.deadline();
        arena.parent.release_deferred(deadline)?;
        arena.trim(deadline)?;
        Ok(before.saturating_sub(arena.reserved()) as usize)
    }

    /// The live buffers that a launch may overwrite before their own graph writes them.
    pub fn aliased_buffers(&self) -> Vec<Aliased> {
        if self.cache().check_not_forked().is_err() {
            return Vec::new();
        }
        let state = self.arena().state();
        (state.live.values())
            .filter(|block| block.overlaps.iter().any(|graph| state.claims.contains_key(graph)))
            .map(|block| Aliased { ptr: block.place.ptr, len: block.len, location: block.location })
            .collect()
    }

    /// What its graphs are launched through.
    #[doc(hidden)]
    pub fn launch_order(&self) -> LaunchOrder {
        LaunchOrder(self.arena().order.clone())
    }

    pub(super) fn arena(&self) -> &Arc<Arena> {
        &self.0.user.arena
    }

    pub(super) fn claim(&self) -> super::arena::ClaimId {
        self.0.user.claim
    }

    pub(super) fn cache(&self) -> &DeviceCache {
        &self.0.cache
    }
}

impl DeviceCache {
    /// The figures of each private pool that was made from this cache and is not yet deleted.
    pub fn private_pools(&self) -> Vec<PoolStats> {
        if self.check_not_forked().is_err() {
            return Vec::new();
        }
        self.device().poll_deferred();
        let all = self.pool().private_pools().into_iter().map(|arena| arena.stats());
        all.filter(|stats| stats.users + stats.driver_allocations > 0).collect()
    }
}

impl Arena {
    fn stats(&self) -> PoolStats {
        let state = self.state();
        PoolStats {
            id: self.id,
            users: state.claims.len(),
            driver_allocations: state.space.store.outstanding(),
            driver_calls: state.space.store.driver_calls() + state.space.views.driver_calls(),
            reserved_bytes: state.space.store.reserved() as usize,
            peak_reserved_bytes: state.space.store.peak_reserved as usize,
            allocated_bytes: state.allocated.now() as usize,
            peak_allocated_bytes: state.allocated.peak() as usize,
            live_buffers: state.live.len(),
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let state = self.state();
        let live = state.live.values().flat_map(|block| block.place.pieces.iter().cloned());
        let spans = live.chain(state.space.free.iter().map(|(range, _)| range.clone())).collect();
        state.space.store.check(&state.space.views, spans)?;
        let is_held = |range| {
            let held =
                state.space.store.homes_within(0..u64::MAX).collect::<rangemap::RangeSet<_>>();
            held.gaps(range).next().is_none()
        };
        let sizes = state.live.values().flat_map(|block| &block.place.pieces).map(Gap::size);
        match state.claims.values().flat_map(|claim| claim.homes.iter()).all(is_held) {
            false => Err("memory that a graph uses was released".into()),
            true if sizes.sum::<u64>() != state.allocated.now() => {
                Err("live bytes are miscounted".into())
            }
            true => Ok(()),
        }
    }
}

impl fmt::Debug for PrivatePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PrivatePool").field(&self.arena().id).finish()
    }
}
