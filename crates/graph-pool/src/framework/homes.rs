//! Memory that takes the cache's place for a while: plain memory on request, and regions.
//!
//! Each is a named pool, a *home*, in which every stream has a second instance, its *twin*. A framework's
//! pool has a subpool for each stream and kind of memory.

use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, OnceLock, Weak};

use device_cache::{DeviceCache, Instance, Strategy};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{RawStream, StreamId};
use rustc_hash::FxHashMap;

use super::{Caller, Framework, Result};
use crate::internals::INTERNALS;

/// A named pool that serves a framework's streams.
pub struct Home {
    /// That pool.
    pub cache: DeviceCache,
    /// By the id of the stream's instance in the framework's own cache.
    twins: Mutex<rank::Twins, FxHashMap<StreamId, Twin>>,
}

struct Twin {
    instance: Instance,
    /// For an unregistered stream, what lives until that is found to have been destroyed.
    original: Option<Weak<Instance>>,
}

#[derive(Default)]
pub(super) struct Homes {
    all: Mutex<rank::Leaf, Vec<Arc<Home>>>,
    plain: OnceLock<Arc<Home>>,
    is_plain: AtomicBool,
    switching: Mutex<rank::PlainSwitch, ()>,
}

/// The memory that a request is to get.
#[derive(Clone)]
pub(super) enum Kind {
    Usual,
    Plain(Arc<Home>),
    Region(Arc<Home>),
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.home().map(Arc::as_ptr) == other.home().map(Arc::as_ptr)
    }
}

impl Kind {
    pub fn home(&self) -> Option<&Arc<Home>> {
        match self {
            Self::Usual => None,
            Self::Plain(home) | Self::Region(home) => Some(home),
        }
    }
}

impl Home {
    /// The instance that serves `caller` here, in place of its `own`.
    pub(super) fn twin_of(&self, caller: Caller<'_>, own: &Instance) -> Result<Instance> {
        if let Some(twin) = self.twins.lock().get(&own.stream().id()) {
            return Ok(twin.instance.clone());
        }
        self.forget(|_| false);
        let original = match caller {
            Caller::Unregistered { instance, .. } => instance.map(Arc::downgrade),
            Caller::Registered(_) => None,
        };
        let instance = self.cache.instance(own.stream())?;
        self.twins.lock().insert(own.stream().id(), Twin { instance: instance.clone(), original });
        Ok(instance)
    }

    fn forget(&self, chosen: impl Fn(&Instance) -> bool) {
        let is_over = |twin: &Twin| twin.original.as_ref().is_some_and(|it| it.strong_count() == 0);
        let mut twins = self.twins.lock();
        let gone: Vec<_> = twins.extract_if(|_, it| is_over(it) || chosen(&it.instance)).collect();
        drop((twins, gone));
    }
}

impl Homes {
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain.load(Acquire)
    }

    /// A region comes first, since only pages can sleep.
    pub fn kind_for(&self, region: Option<&Arc<Home>>) -> Kind {
        match (region, self.plain.get().filter(|_| self.is_plain())) {
            (Some(region), _) => Kind::Region(region.clone()),
            (None, Some(plain)) => Kind::Plain(plain.clone()),
            (None, None) => Kind::Usual,
        }
    }

    /// Drops the `chosen` twins, and those of destroyed streams. Their memory goes at the next trim.
    pub fn forget_twins(&self, chosen: impl Fn(&Instance) -> bool) {
        let all = self.all.lock().clone();
        all.iter().for_each(|home| home.forget(&chosen));
    }

    fn add(&self, cache: DeviceCache) -> Arc<Home> {
        let home = Arc::new(Home { cache, twins: Mutex::default() });
        self.all.lock().push(home.clone());
        home
    }
}

impl Framework {
    /// Sets whether later allocations come from `cuMemAlloc`, in pools too. A cache that has no pages
    /// gives such memory anyway. The idle pages wait until it is switched back, a trim or a shortage.
    pub fn set_plain(&self, is_plain: bool) -> Result<()> {
        if self.cache.strategy() != Strategy::Paged {
            return Ok(());
        }
        let _one_at_a_time = self.homes.switching.lock();
        if is_plain && self.homes.plain.get().is_none() {
            let config = INTERNALS.pool(&self.cache).config().strategy(Strategy::Segments);
            let home = self.homes.add(self.cache.create_pool("plain", config)?);
            self.homes.plain.get_or_init(|| home);
        }
        self.homes.is_plain.store(is_plain, Release);
        Ok(())
    }

    /// Makes the memory for the requests that name a [region](super::Ask::region). What such a request gets
    /// of a framework's pool is in a graph pool of it.
    pub fn add_region(&self, tag: &str) -> Result<Arc<Home>> {
        Ok(self.homes.add(self.cache.create_region(&format!("region {tag}"))?))
    }

    /// Lets go of a registered stream, which is about to be unregistered.
    pub fn forget_stream(&self, stream: RawStream) {
        self.homes.forget_twins(|it| it.stream().as_raw() == stream && it.stream().is_in_reach());
    }

    /// The pool of plain memory, if that has been made.
    pub fn plain_cache(&self) -> Option<&DeviceCache> {
        self.homes.plain.get().map(|home| &home.cache)
    }

    /// The framework's own cache, and that pool.
    pub fn usual_caches(&self) -> impl Iterator<Item = &DeviceCache> {
        [&self.cache].into_iter().chain(self.plain_cache())
    }

    /// Those, and the pools of its regions.
    pub fn caches(&self) -> Vec<DeviceCache> {
        let homes = self.homes.all.lock();
        [&self.cache].into_iter().chain(homes.iter().map(|home| &home.cache)).cloned().collect()
    }
}

impl std::fmt::Debug for Home {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Home").field(&self.cache.name()).finish()
    }
}
