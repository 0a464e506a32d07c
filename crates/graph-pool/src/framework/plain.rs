//! Plain memory on request, for libraries that cannot use mapped pages.
//!
//! Meanwhile the cache's allocations go to a named pool of segments, and each pool's to subpools of
//! segments. The idle pages wait until it is switched back, or go at a trim or a shortage.

use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, OnceLock, Weak};

use device_cache::{DeviceCache, Instance, Strategy};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{RawStream, StreamId};
use rustc_hash::FxHashMap;

use super::{Caller, Framework, Result};
use crate::internals::INTERNALS;

#[derive(Default)]
pub(super) struct Plain {
    is_on: AtomicBool,
    pub cache: OnceLock<DeviceCache>,
    /// By the id of the stream's instance in the cache of pages.
    twins: Mutex<rank::PlainInstances, FxHashMap<StreamId, Twin>>,
}

/// A stream's instance in the pool of segments.
struct Twin {
    instance: Instance,
    /// For an unregistered stream, what lives until that is found to have been destroyed.
    original: Option<Weak<Instance>>,
}

impl Plain {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Acquire)
    }

    /// The instance that serves `caller` in place of its `own`, if plain memory is on.
    pub fn twin_of(&self, caller: Caller<'_>, own: &Instance) -> Result<Option<Instance>> {
        let Some(cache) = self.cache.get().filter(|_| self.is_on()) else { return Ok(None) };
        if let Some(twin) = self.twins.lock().get(&own.stream().id()) {
            return Ok(Some(twin.instance.clone()));
        }
        self.forget(|_| false);
        let original = match caller {
            Caller::Unregistered { instance, .. } => instance.map(Arc::downgrade),
            Caller::Registered(_) => None,
        };
        let instance = cache.instance(own.stream())?;
        self.twins.lock().insert(own.stream().id(), Twin { instance: instance.clone(), original });
        Ok(Some(instance))
    }

    /// Drops the `chosen` twins, and those of destroyed streams. Their memory goes at the next trim.
    pub fn forget(&self, chosen: impl Fn(&Instance) -> bool) {
        let is_over = |twin: &Twin| twin.original.as_ref().is_some_and(|it| it.strong_count() == 0);
        let mut twins = self.twins.lock();
        let gone: Vec<_> = twins.extract_if(|_, it| is_over(it) || chosen(&it.instance)).collect();
        drop((twins, gone));
    }
}

impl Framework {
    /// Sets whether later allocations come from `cuMemAlloc`, in pools too. A cache that has no pages
    /// gives such memory anyway.
    pub fn set_plain(&self, is_plain: bool) -> Result<()> {
        if self.cache.strategy() != Strategy::Paged {
            return Ok(());
        }
        let _one_at_a_time = self.switching.lock();
        if is_plain && self.plain.cache.get().is_none() {
            let config = INTERNALS.pool(&self.cache).config().strategy(Strategy::Segments);
            let cache = self.cache.create_pool("plain", config)?;
            self.plain.cache.get_or_init(|| cache);
        }
        self.plain.is_on.store(is_plain, Release);
        Ok(())
    }

    /// Lets go of a registered stream, which is about to be unregistered.
    pub fn forget_stream(&self, stream: RawStream) {
        self.plain.forget(|it| it.stream().as_raw() == stream && it.stream().is_in_reach());
    }

    /// The cache, and its pool of segments if that has been made.
    pub fn caches(&self) -> impl Iterator<Item = &DeviceCache> {
        [&self.cache].into_iter().chain(self.plain.cache.get())
    }
}
