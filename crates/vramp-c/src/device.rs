//! One device, as the C library sees it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use device_cache::{Config, DeviceCache, FirstSpill, Reservation, Strategy, Watcher};
use gpu_sys::lock::CurrentThread;
use gpu_sys::{Device, DevicePtr, Origin, RawStream};
use graph_pool::framework::{Ask, Deferred, Framework, PoolName, Unannounced};

use crate::accounts::Accounts;
use crate::blocks::{BlockTable, DeviceRecord, LiveBlock, PendingBlock};
use crate::counters::{Counter, Stats, Unreleasable};
use crate::events::{self, Action, Event};
use crate::internals::INTERNALS;
use crate::segment_table::SegmentTable;
use crate::sharing::Sharing;
use crate::status::{Result, Status};
use crate::streams::{NamedStream, Streams};
use crate::{caller, pinned, regions};

/// What PyTorch and CuPy align to. With every length a multiple of it, so is every address.
const ALIGNMENT: usize = 512;

pub(crate) struct DeviceState {
    origin: Origin,
    pub home: &'static DeviceRecord,
    pub blocks: &'static BlockTable,
    pub framework: Arc<Framework>,
    pub streams: Streams,
}

/// Turns the cache's events into the observer's, and into statistics.
#[derive(Default)]
struct Listener(OnceLock<&'static DeviceRecord>);

impl DeviceState {
    pub fn new(device: &Device, config: Config, blocks: &'static BlockTable) -> Result<Self> {
        let listener = Arc::new(Listener::default());
        let cache = DeviceCache::with_config(device, config.watcher(listener.clone()))?;
        if cache.strategy() == Strategy::DriverPool {
            let message = "the C library does not offer the strategy `driver-pool`";
            return Err(Status::Unsupported.because(message));
        }
        let (accounts, streams) =
            (Accounts::new(INTERNALS.pool(&cache).has_exact_peaks()), Streams::new(&cache)?);
        // SAFETY: the C library's callers keep that contract.
        let (ordinal, framework) = (device.ordinal() as c_int, unsafe { Framework::new(cache) }?);
        let (segments, sharing) = (SegmentTable::default(), Sharing::new(device));
        let record =
            DeviceRecord { ordinal, accounts, framework: framework.clone(), segments, sharing };
        // A device stays open for as long as the process lives.
        let home = &*Box::leak(Box::new(record));
        listener.0.get_or_init(|| home);
        Ok(Self { origin: device.origin(), home, blocks, framework, streams })
    }

    pub fn cache(&self) -> &DeviceCache {
        &self.framework.cache
    }

    pub fn device(&self) -> &Device {
        self.framework.device()
    }

    /// A lock that another thread held at the fork stays locked in the child.
    #[inline(always)]
    pub fn check_not_forked(&self) -> Result<()> {
        let message = "this process is a forked child, which cannot use its parent's GPU memory";
        if self.origin.is_forked() { Err(Status::Forked.because(message)) } else { Ok(()) }
    }

    /// # Safety
    /// `stream` must be live during the call, and not be unregistered meanwhile. The caller keeps the
    /// rules of [`Framework::alloc`].
    #[inline(always)]
    pub unsafe fn alloc_if_hit(
        &self,
        thread: CurrentThread<'_>,
        asked: usize,
        stream: RawStream,
    ) -> Option<DevicePtr> {
        if events::are_observed() || self.framework.diverts() || regions::current().is_some() {
            return None;
        }
        // An overflow gives zero, which is no hit. Neither is any call in a forked child.
        let len = asked.wrapping_add(ALIGNMENT - 1) & !(ALIGNMENT - 1);

        // SAFETY: passed on to the caller.
        let buffer = unsafe { self.streams.fast_path(stream) }?.alloc_if_hit(thread, len)?;
        Some(self.blocks.insert(thread, LiveBlock::new(self.home, buffer, asked, stream)))
    }

    /// Any allocation, hit or not, and `at` an address if the caller chooses one.
    ///
    /// # Safety
    /// As for `alloc_if_hit`.
    pub unsafe fn alloc(
        &self,
        (asked, at): (usize, Option<DevicePtr>),
        stream: RawStream,
        unannounced: Unannounced,
    ) -> Result<DevicePtr> {
        let len = asked.checked_next_multiple_of(ALIGNMENT).unwrap_or(asked);
        let region = regions::current().map(|it| it.home_in(&self.framework)).transpose()?;
        let ask = Ask { len, traced_len: asked, at, region };
        let is_usual = at.is_none() && region.is_none() && !self.framework.diverts();
        let is_usual = is_usual && !self.framework.borrows_before_spilling();
        // SAFETY: passed on to the caller.
        let instance = unsafe { self.streams.fast_path(stream) }.filter(|_| is_usual);
        let error = match instance.map(|instance| instance.alloc(len)).transpose() {
            Ok(Some(buffer)) => {
                return Ok(self.blocks.add(LiveBlock::new(self.home, buffer, asked, stream)));
            }
            outcome => outcome.err(),
        };
        // SAFETY: as above.
        let (named, placed) = unsafe {
            let named = self.name_stream(stream)?;
            let placed = match error {
                Some(error) => self.framework.borrow_after(error, named.caller(), ask),
                None => self.framework.alloc(named.caller(), ask, unannounced),
            };
            (named, placed.map_err(crate::status::Failure::from))
        };
        if placed.as_ref().is_err_and(|failure| failure.status() == Status::OutOfMemory) {
            self.home.accounts.change(|stats| stats.refusals += 1);
        }
        let (buffer, pool) = placed?;
        let block = LiveBlock::new(self.home, buffer, asked, stream);
        Ok(self.blocks.add(block.in_pool(pool, named.caller().id())))
    }

    /// # Safety
    /// `stream` must be live until the result is dropped.
    pub unsafe fn name_stream(&self, stream: RawStream) -> Result<NamedStream> {
        // SAFETY: passed on to the caller.
        let (named, has_abandoned) = unsafe { self.streams.name(stream) }?;
        if has_abandoned {
            pinned::wait_if_crowded()?;
            self.framework.collect_if_crowded()?;
        }
        Ok(named)
    }

    /// Records a stream of this device for any device's block. Says whether `ptr` is a live block.
    pub fn record_use(&self, ptr: DevicePtr, stream: &NamedStream) -> Result<bool> {
        let (user, id) = (self.streams.timeline_of(stream)?, stream.caller().id());
        let record = |block: &mut LiveBlock| {
            let is_own = std::ptr::eq(block.home, self.home) && id.is_some() && id == block.owner();
            if !is_own && block.add_user(&user) && matches!(stream, NamedStream::Registered(..)) {
                block.buffer.trace_use(stream.caller().stream());
            }
        };
        Ok(self.blocks.live.at(ptr, record).is_some())
    }

    /// # Safety
    /// If it is registered, `stream` must be live.
    pub unsafe fn unregister(&self, stream: RawStream) -> Result<()> {
        let wait_for_blocks = |timeline: &Arc<_>| {
            let needs_stream = |it: &Deferred| {
                PendingBlock::of(&*it.value).is_some_and(|block| block.stream == stream)
                    || it.until.iter().any(|point| Arc::ptr_eq(&point.timeline, timeline))
            };
            Ok(self.framework.wait_for_deferred_frees(needs_stream)?)
        };
        self.framework.forget_stream(stream);
        // SAFETY: passed on to the caller.
        unsafe { self.streams.unregister(stream, wait_for_blocks) }
    }

    pub fn trim(&self) -> Result<()> {
        if self.framework.trim()? {
            self.streams.forget_idle();
        }
        Ok(())
    }

    pub fn stats(&self) -> Stats {
        self.framework.poll_deferred_frees();
        let stats = self.home.accounts.stats(INTERNALS.pool(self.cache()).group.shortages());
        let caches = self.framework.caches();
        let asleep = caches.iter().filter(|it| INTERNALS.pool(it).check_awake().is_err());
        Stats {
            sleeping_bytes: asleep.map(|it| regions::Bytes::of(it).sleeping).sum(),
            spilled_bytes: self.cache().spilled_by_all_pools() as u64,
            peak_spilled_bytes: self.cache().peak_spilled_by_all_pools() as u64,
            ..stats
        }
    }

    /// The pools whose idle memory the calling thread's next request may get.
    pub fn serving_caches(&self) -> Vec<DeviceCache> {
        match regions::current() {
            Some(region) => Vec::from_iter(region.cache_on(self.device())),
            None => self.framework.usual_caches().cloned().collect(),
        }
    }

    pub fn unreleasable(&self) -> Unreleasable {
        let [small, large, whole, _on_host] =
            INTERNALS.pool(self.cache()).unreleasable_in_group().0;
        Unreleasable {
            small_ranges: small.count,
            small_bytes: small.bytes,
            large_ranges: large.count + whole.count,
            large_bytes: large.bytes + whole.bytes,
        }
    }

    /// Shows each of its live blocks to `visit`, under a lock.
    pub fn for_each_block(&self, mut visit: impl FnMut(&LiveBlock)) {
        self.blocks.live.for_each(|block| {
            if std::ptr::eq(block.home, self.home) {
                visit(block);
            }
        });
    }

    /// The address and the length of each live block of the pool, in address order.
    pub fn blocks_in(&self, pool: PoolName) -> BTreeMap<DevicePtr, usize> {
        let mut blocks = BTreeMap::new();
        self.for_each_block(|it| {
            blocks.extend((it.pool() == pool).then(|| (it.buffer.ptr(), it.len)))
        });
        blocks
    }
}

impl DeviceRecord {
    fn count(&self, page: &Reservation, change: fn(&mut Counter, u64)) {
        if page.is_on_host {
            return;
        }
        self.accounts.change(|stats| {
            stats.change(page.is_for_small_blocks, |usage| {
                change(&mut usage.pages, 1);
                change(&mut usage.reserved_bytes, page.len as u64);
            });
        });
    }

    /// To an observer a page that sleeps or moves is still there, as are its blocks.
    fn tell(&self, page: &Reservation, action: Action) {
        if page.keeps_addresses {
            return;
        }
        events::tell(|| {
            let owner = page.private_pool.and_then(|id| self.framework.owner_of(id.get()));
            let (pool, stream) = owner.unwrap_or((PoolName::CACHE, RawStream::DEFAULT));
            let (ptr, stream, pool) = (page.ptr as _, stream.as_ptr().cast(), pool.into());
            Event {
                action,
                device: self.ordinal,
                ptr,
                size: page.len,
                stream,
                pool,
                is_page: page.is_mapped,
            }
        });
    }
}

impl Watcher for Listener {
    fn reserved(&self, page: &Reservation) {
        let Some(home) = self.0.get() else { return };
        if !page.is_mapped {
            home.segments.add(page);
        }
        home.count(page, Counter::add);
        home.tell(page, Action::Reserved);
    }

    fn releasing(&self, page: &Reservation) {
        let Some(home) = self.0.get() else { return };
        if page.is_mapped {
            home.sharing.recall();
        }
        home.tell(page, Action::Releasing);
    }

    fn released(&self, page: &Reservation) {
        let Some(home) = self.0.get() else { return };
        home.segments.remove(page);
        home.count(page, Counter::remove);
        home.tell(page, Action::Released);
    }

    fn forgotten(&self, page: &Reservation) {
        let Some(home) = self.0.get() else { return };
        [Action::Releasing, Action::Released].into_iter().for_each(|it| home.tell(page, it));
    }

    fn first_spill(&self, first: &FirstSpill) {
        first.warn(caller::line());
    }

    fn missed(&self) {
        if let Some(home) = self.0.get() {
            events::reclaim(home.ordinal);
            home.framework.review_announcements();
        }
    }
}
