//! Graph pools for a framework, such as PyTorch, that names them, counts their users, and begins and
//! launches its graphs itself.
//!
//! Its waits and launches cannot be seen. So a pool has a *subpool* for each stream, and a freed
//! block is reused only there, which needs no order but the stream's own. Each subpool is a
//! [`GraphPool`](crate::GraphPool).

mod announcements;
mod captured_frees;
mod error;
mod homes;
mod layouts;
mod pools;
mod reclaim;
mod routing;
mod subpool;
mod subpools;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use device_cache::graphs::internal::{FixedRange, put_off_spill};
use device_cache::{Buffer, DeviceCache, ErrorKind, Instance};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Scope, Timeline};
use gpu_sys::{Device, DevicePtr, RawStream, Stream, StreamId};

use crate::routes::Routes;
use announcements::Announcements;
use captured_frees::CapturedFrees;
pub use error::{Error, Result};
pub use homes::Home;
use homes::Homes;
pub use layouts::PoolLayout;
pub use pools::PoolName;
use pools::Pools;
pub use reclaim::Deferred;
pub use routing::Filter;
use routing::Target;
use subpool::Role;

/// One device's cache, with the pools and the captures of a framework.
pub struct Framework {
    /// Where allocations go that no pool takes.
    pub cache: DeviceCache,
    default_instance: Instance,
    /// Follows the work of every stream, whatever the settings, also of those that have been destroyed.
    all_streams: Arc<Timeline>,
    pools: Mutex<rank::FrameworkPools, Pools>,
    /// The pool and the stream that each subpool serves. It is read under a subpool's lock.
    owners: Mutex<rank::Leaf, HashMap<u64, (PoolName, RawStream)>>,
    routes: Routes<Target>,
    announcements: Announcements,
    captured_frees: CapturedFrees,
    homes: Homes,
    this: Weak<Self>,
}

/// The stream of one call.
#[derive(Clone, Copy, Debug)]
pub enum Caller<'a> {
    /// The framework has promised that it stays alive, so its instance may name it at any time.
    Registered(&'a Instance),
    /// It may be destroyed after the call.
    Unregistered {
        /// A borrow for the call.
        stream: &'a Stream,
        /// What holds its memory, and is dropped once the stream is found to have been destroyed.
        /// `None` if it is being captured, and cannot be told from other streams.
        instance: Option<&'a Arc<Instance>>,
        /// Whether it is being captured.
        is_captured: bool,
    },
}

/// Where a capture that nobody announced allocates, if its stream is not registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unannounced {
    /// In a pool that is made for it, and that its graph keeps.
    InOwnPool,
    /// In its stream's cached memory, where the settings allow that.
    InCache,
}

/// What a framework asks for.
#[derive(Clone, Copy, Debug)]
pub struct Ask<'a> {
    /// The bytes of the block.
    pub len: usize,
    /// What a trace is to show instead.
    pub traced_len: usize,
    /// Its address, if the caller chooses that. The stream must have idle memory there.
    pub at: Option<DevicePtr>,
    /// The region that it is to lie in, if any.
    pub region: Option<&'a Arc<Home>>,
}

impl<'a> Caller<'a> {
    /// The stream, which may be kept only if it is registered.
    pub fn stream(self) -> &'a Stream {
        match self {
            Self::Registered(instance) => instance.stream(),
            Self::Unregistered { stream, .. } => stream,
        }
    }

    /// The id of the instance whose memory the stream uses.
    pub fn id(self) -> Option<StreamId> {
        self.instance().map(|instance| instance.stream().id())
    }

    fn instance(self) -> Option<&'a Instance> {
        match self {
            Self::Registered(instance) => Some(instance),
            Self::Unregistered { instance, .. } => instance.map(|it| &**it),
        }
    }
}

impl Framework {
    /// It has no pools yet.
    ///
    /// # Safety
    /// The caller must keep the contract of a framework: it orders the launches of a pool's graphs,
    /// and keeps a pool for as long as a graph that uses its memory may run.
    pub unsafe fn new(cache: DeviceCache) -> Result<Arc<Self>> {
        let default_instance = cache.default_instance()?;
        let all_streams = Timeline::new(cache.device(), Scope::UnnamedStream);
        let (pools, owners, routes, announcements, captured_frees) = Default::default();
        Ok(Arc::new_cyclic(|this| Self {
            cache,
            default_instance,
            all_streams,
            pools,
            owners,
            routes,
            announcements,
            captured_frees,
            homes: Homes::default(),
            this: this.clone(),
        }))
    }

    /// Whose memory this is.
    pub fn device(&self) -> &Device {
        self.cache.device()
    }

    /// Whether any allocation may go to a pool or to plain memory. If not, a registered stream can ask
    /// its instance.
    #[inline(always)]
    pub fn diverts(&self) -> bool {
        !self.routes.is_empty() | self.homes.is_plain()
    }

    /// Whether a request that the cache cannot meet is to try pools that lend their memory, and only then
    /// spill. Such a request must go through [`alloc`](Self::alloc).
    pub fn borrows_before_spilling(&self) -> bool {
        self.cache.spill_limit() > 0 && !self.lenders().is_empty()
    }

    /// Allocates where the routes say, and names that pool.
    ///
    /// # Safety
    /// The framework must keep the rules of PyTorch's allocator. Work on a block follows its stream's
    /// earlier work, a block that other streams use is freed through `defer_free`, and a pool keeps a
    /// user until the last launch of its graphs is queued.
    pub unsafe fn alloc(
        &self,
        caller: Caller<'_>,
        ask: Ask<'_>,
        unannounced: Unannounced,
    ) -> Result<(Buffer, PoolName)> {
        // With events on the whole device, a miss in the cache would break a capture.
        let may_use_cache = !matches!(caller, Caller::Unregistered { is_captured: true, .. })
            || unannounced == Unannounced::InCache && self.device().expects_hidden_captures();
        // SAFETY: passed on to the caller.
        unsafe {
            match (self.pool_for(caller.stream()), caller.instance().filter(|_| may_use_cache)) {
                (Some(pool), _) => Ok((self.alloc_in((pool, Role::Own), ask, caller)?, pool)),
                (None, None) => self.alloc_unannounced(ask, caller),
                (None, Some(own)) => {
                    let kind = self.homes.kind_for(ask.region);
                    let twin = kind.home().map(|home| home.twin_of(caller, own)).transpose()?;
                    let alloc = || match alloc_in_cache(twin.as_ref().unwrap_or(own), ask) {
                        Ok(buffer) => Ok((buffer, PoolName::CACHE)),
                        Err(error) => self.borrow_after(error, caller, ask),
                    };
                    let put_off = self.borrows_before_spilling().then(put_off_spill).flatten();
                    put_off.and_then(|_not_yet| alloc().ok()).map_or_else(alloc, Ok)
                }
            }
        }
    }

    /// Makes idle pages at those addresses, for the stream in a pool or the cache. Says whether there
    /// was room. A pool keeps them mapped while it has a user.
    pub fn add_fixed(
        &self,
        pool: PoolName,
        caller: Caller<'_>,
        fixed: &FixedRange,
    ) -> Result<bool> {
        let is_captured = || Error::InUse("the stream is being captured");
        match pool {
            PoolName::CACHE => Ok(caller.instance().ok_or_else(is_captured)?.add_fixed(fixed)?),
            _ => Ok(self.subpool_for(pool, self.identify(caller, None), None)?.add_fixed(fixed)?),
        }
    }

    /// If the cache has run out of memory, tries the pools that lend theirs.
    ///
    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub unsafe fn borrow_after(
        &self,
        error: device_cache::Error,
        caller: Caller<'_>,
        ask: Ask<'_>,
    ) -> Result<(Buffer, PoolName)> {
        let is_refusal = matches!(error.kind(), ErrorKind::OutOfMemory(_));
        // SAFETY: passed on to the caller.
        let borrow =
            |pool| Some((unsafe { self.alloc_in((pool, Role::Lender), ask, caller) }.ok()?, pool));
        is_refusal
            .then(|| self.lenders().into_iter().find_map(borrow))
            .flatten()
            .ok_or(error.into())
    }

    /// The pool and the stream that the subpool with this [number](crate::PoolId::get) serves.
    pub fn owner_of(&self, subpool: u64) -> Option<(PoolName, RawStream)> {
        self.owners.lock().get(&subpool).copied()
    }
}

fn alloc_in_cache(instance: &Instance, ask: Ask<'_>) -> device_cache::Result<Buffer> {
    match ask.at {
        Some(ptr) => instance.alloc_at(&instance.request(ask.len, ask.traced_len)?, ptr),
        None => instance.alloc_traced(ask.len, ask.traced_len),
    }
}

impl std::fmt::Debug for Framework {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Framework").field(self.device()).finish()
    }
}
