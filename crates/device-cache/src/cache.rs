//! The cache of one device, and its named pools.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{Device, PointerTable, RawStream, Stream};

use crate::buffer::Buffer;
use crate::config::{Config, Strategy};
use crate::error::{ErrorKind, Result, check_not_forked};
use crate::events::Event;
use crate::instance::Instance;
use crate::pool::Pool;
use crate::stats::Stats;
use crate::tracking::Site;

/// A pool of one device's memory, which serves all streams. Clones are cheap and share it.
///
/// The memory returns to the driver after the last clone, [`Instance`] and
/// [`Buffer`](crate::Buffer) have gone. That never waits: if work is still queued, or the strategy
/// is not `paged`, the release is [deferred](Device::defer). To be sure of it,
/// [`trim`](Self::trim) before the drop or [synchronise](Device::synchronize) after it.
#[derive(Clone)]
pub struct DeviceCache(Arc<Handle>);

/// What holds instances or buffers, and so cannot be held by the pool.
struct Handle {
    pool: Arc<Pool>,
    default_instance: OnceLock<Instance>,
    shared: Arc<Shared>,
}

/// The part of that which named pools share with their cache.
#[derive(Default)]
struct Shared {
    raw_blocks: OnceLock<PointerTable<Buffer>>,
    named: Mutex<rank::NamedPools, HashMap<Box<str>, Weak<Handle>>>,
}

impl DeviceCache {
    /// A cache with the settings of [`Config::from_env`]. It reserves nothing until asked to.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_config(device, Config::from_env()?)
    }

    /// A cache with exactly these settings.
    pub fn with_config(device: &Device, config: Config) -> Result<Self> {
        let (pool, shared) = (Pool::new(device, config, None)?, Arc::default());
        Ok(Self(Arc::new(Handle { pool, default_instance: OnceLock::new(), shared })))
    }

    /// A named pool: a cache with memory, settings, statistics and trims of its own.
    ///
    /// The first cache's limit and headroom cover all its pools, and one that runs short trims the
    /// others. The name is taken for as long as a clone of the result lives.
    pub fn create_pool(&self, name: &str, config: Config) -> Result<Self> {
        // Asked again below, for a race. A pool that is made only to be refused would be recorded.
        if self.find_pool(name).is_some() {
            return Err(ErrorKind::PoolExists(name.into()).into());
        }

        let pool = Pool::new(self.device(), config, Some((name, self.pool())))?;
        let shared = self.0.shared.clone();
        let front = Arc::new(Handle { pool, default_instance: OnceLock::new(), shared });
        let mut named = self.0.shared.named.lock();
        if named.get(name).is_some_and(|front| front.strong_count() > 0) {
            return Err(ErrorKind::PoolExists(name.into()).into());
        }
        // Dead entries go only when the map would have to grow, so a call takes constant time on average.
        if named.len() == named.capacity() {
            named.retain(|_, front| front.strong_count() > 0);
            let live = named.len();
            named.reserve(live);
        }
        named.insert(name.into(), Arc::downgrade(&front));
        Ok(Self(front))
    }

    /// The pool of this name, if there is one.
    pub fn find_pool(&self, name: &str) -> Option<Self> {
        self.check_not_forked().ok()?;
        self.0.shared.named.lock().get(name)?.upgrade().map(Self)
    }

    /// All named pools that [`find_pool`](Self::find_pool) would find, by name.
    pub fn named_pools(&self) -> Vec<Self> {
        let all =
            |()| self.0.shared.named.lock().values().filter_map(Weak::upgrade).map(Self).collect();
        let mut pools: Vec<Self> = self.check_not_forked().map(all).unwrap_or_default();
        pools.sort_by(|left, right| left.name().cmp(&right.name()));
        pools
    }

    /// Its name, if it is a named pool.
    pub fn name(&self) -> Option<&str> {
        self.pool().name.as_deref()
    }

    /// The device whose memory this is.
    pub fn device(&self) -> &Device {
        &self.pool().device
    }

    /// The strategy in use.
    pub fn strategy(&self) -> Strategy {
        self.pool().config.strategy
    }

    /// Why the cache uses segments, if it was asked for pages.
    pub fn fallback_reason(&self) -> Option<&gpu_sys::Error> {
        self.pool().fallback_reason.as_ref()
    }

    /// The cache on `stream`. While one instance of a stream lives, this gives a clone of it.
    ///
    /// Keep the instance: this call takes the pool's lock, which allocation hits do not.
    pub fn instance(&self, stream: &Stream) -> Result<Instance> {
        self.check_not_forked()?;
        if stream.device() != self.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        let instance = self.pool().with_shard(stream, |it| Instance::new(self.pool(), it, stream));
        if stream.as_raw() == RawStream::DEFAULT {
            self.0.default_instance.get_or_init(|| instance.clone());
        }
        Ok(instance)
    }

    /// The cache on a new stream, which it owns.
    pub fn new_instance(&self) -> Result<Instance> {
        self.instance(&self.device().new_stream()?)
    }

    /// The cache on the legacy default stream. Dropping clones of it never finalises it.
    pub fn default_instance(&self) -> Result<Instance> {
        match self.0.default_instance.get() {
            Some(instance) => Ok(instance.clone()),
            None => self.instance(&self.device().default_stream()?),
        }
    }

    /// Returns all idle memory to the driver, and says how many bytes of the device that was.
    ///
    /// It first waits for the work queued on that memory, for at most [`Config::max_wait`]; what is
    /// busy after that stays cached. While a [`FreeGuard`](gpu_sys::FreeGuard) lives, it waits for
    /// nothing and releases only mapped pages. While a graph capture is open, it too releases only those.
    ///
    /// It covers what no buffer or graph uses of the [graph pools](crate::graphs) made from this.
    pub fn trim(&self) -> Result<usize> {
        self.check_not_forked()?;
        let (pool, deadline) = (self.pool(), self.pool().deadline());
        pool.events.emit(Event::Trimmed);
        Ok(pool.trim_with_members(deadline)? as usize)
    }

    /// The present figures. In a forked child they are all zero.
    pub fn stats(&self) -> Stats {
        self.check_not_forked().map(|()| self.pool().stats()).unwrap_or_default()
    }

    /// The bytes that the cache and all its named and graph pools hold now.
    pub fn reserved_by_all_pools(&self) -> usize {
        self.check_not_forked().map_or(0, |()| self.pool().reserved_by_group() as usize)
    }

    /// Lowers every peak of the statistics to its present value.
    pub fn reset_peaks(&self) {
        if self.check_not_forked().is_ok() {
            self.pool().reset_peaks();
        }
    }

    /// Sets a limit over the cache and all its pools, in place of the last one set here. The first
    /// cache's [`Config::limit`] holds besides. What is reserved already stays until a trim.
    pub fn set_limit(&self, bytes: Option<usize>) {
        self.pool().group.budget.set_limit(bytes.map_or(u64::MAX, |bytes| bytes as u64));
    }

    /// Sets what the cache and all its pools leave free on the device. A pool's own
    /// [`Config::headroom`] holds besides.
    pub fn set_headroom(&self, bytes: usize) {
        self.pool().group.budget.set_headroom(bytes as u64);
    }

    /// How many more bytes it could reserve now, within its limits and the device's free memory.
    pub fn room_to_grow(&self) -> Result<usize> {
        self.check_not_forked()?;
        Ok(self.pool().room()? as usize)
    }

    /// Its [`Config::max_wait`].
    pub fn max_wait(&self) -> std::time::Duration {
        self.pool().config.max_wait
    }

    /// The bytes of its pages or segments that hold no live buffer, and that a [trim](Self::trim) would release.
    pub fn releasable_bytes(&self) -> usize {
        self.check_not_forked().map_or(0, |()| self.pool().releasable_bytes() as usize)
    }

    /// The longest idle range of any stream. Longer requests may still be served without growing.
    pub fn largest_free_block(&self) -> usize {
        self.check_not_forked().map_or(0, |()| self.pool().largest_free_block() as usize)
    }

    /// Memory by tag and call site, the most live bytes first. It is empty unless the cache
    /// [tracks](Config::track).
    pub fn sites(&self) -> Vec<Site> {
        let sites = |()| self.pool().tracker.sites(self.device().ordinal());
        self.check_not_forked().map(sites).unwrap_or_default()
    }

    /// Checks the cache's internal invariants, in time linear in its blocks. This is for tests.
    pub fn check_invariants(&self) -> Result<()> {
        self.check_not_forked()?;
        self.pool().check().map_err(|broken| ErrorKind::Corrupt(broken.into()).into())
    }

    /// The file that it [records](crate::Config::record) to, whose name may have got a number.
    pub fn recording_path(&self) -> Option<&std::path::Path> {
        self.pool().events.tap.as_ref().map(|tap| tap.path())
    }

    /// Waits until the trace has every call so far, or says why recording has stopped.
    ///
    /// The last drop and a normal exit do so too. It is needed before `_exit`, `exec` or `abort`.
    pub fn flush_recording(&self) -> Result<()> {
        self.check_not_forked()?;
        Ok(self.pool().events.tap.as_ref().map_or(Ok(()), |tap| tap.flush())?)
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }

    /// The raw blocks of the cache and its named pools.
    pub(crate) fn raw_blocks(&self) -> &PointerTable<Buffer> {
        self.0.shared.raw_blocks.get_or_init(PointerTable::default)
    }

    /// An error in a forked child, where a lock that another thread held at the fork stays locked.
    /// For the crate `graph-pool` alone.
    #[doc(hidden)]
    pub fn check_not_forked(&self) -> Result<()> {
        check_not_forked(self.device().origin())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Another thread may have been half-way through changing it at the fork.
        if self.pool.device.origin().is_forked() {
            std::mem::forget(self.shared.clone());
        }
    }
}

impl fmt::Debug for DeviceCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("DeviceCache");
        tuple.field(&self.name()).field(self.device()).field(&self.pool().config).finish()
    }
}
