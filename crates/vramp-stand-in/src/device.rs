//! The caches of one device's primary context.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use device_cache::graphs::internal::put_off_spill;
use device_cache::{
    Buffer, Config, DeviceCache, ErrorKind, FirstSpill, Instance, Reservation, Stats, Strategy,
    Watcher,
};
use gpu_sys::{Device, Driver, HiddenCaptures};
use numa_host::{Backing, PinnedCache};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use crate::driver::{self, Handle, fetch, real};
use crate::log;
use crate::pools::{Gauge, Pool};

/// What the driver aligns all device memory to. With every length a multiple of it, so is every address.
const ALIGNMENT: usize = 512;

pub struct DeviceState {
    pub ordinal: c_int,
    pub context: Handle,
    pub driver: Driver,
    /// For stream-ordered memory. Its limit covers the other too.
    pub ordered: DeviceCache,
    /// For `cuMemAlloc`, whose callers may want a classic IPC handle.
    pub plain: DeviceCache,
    /// For ordinary pinned memory, and for write-combined.
    pub pinned: [PinnedCache; 2],
    pub limit: Option<usize>,
    /// The pool of `cuMemAllocAsync`, unless that is one which vramp does not serve.
    pub current_pool: Option<&'static Pool>,
    /// Held while the process has a capture open, so that the caches make no call that would break it.
    pub capture_guard: Option<HiddenCaptures>,
    pub plain_used: Gauge,
    pub pinned_used: Gauge,
    /// Set once plain memory has been freed in a stream's order, and so may be idle before its work is over.
    pub has_freed_plain_early: AtomicBool,
    /// Both caches on a stream that gets no work, for memory that is valid on every stream at once.
    unordered: [Instance; 2],
    segments: Arc<Segments>,
    retired: Mutex<Vec<Buffer>>,
}

/// The addresses of the plain memory that a cache holds, live or idle.
#[derive(Default)]
struct Segments(Mutex<RangeSet<u64>>);

impl DeviceState {
    /// It retains the primary context once.
    pub fn open(ordinal: c_int, context: Handle) -> Result<Self, Box<dyn std::error::Error>> {
        let segments = Arc::<Segments>::default();
        let mut config = Config::from_env()?.watcher(segments.clone());
        if let Some(path) = log::trace_path() {
            config = config.record(path).track(true);
        }
        let driver = Driver::cuda_in(driver::LIBRARY)?;
        let device = driver.device(ordinal as usize)?;
        let ordered = DeviceCache::with_config(&device, config.clone())?;
        let limit = config.limit_bytes();
        let plain = ordered.create_pool("cuMemAlloc", config.strategy(Strategy::Fitted))?;
        let stream = device.new_stream()?;
        let pinned =
            |backing| PinnedCache::with_config(&device, numa_host::Config::new().backing(backing));
        Ok(Self {
            ordinal,
            context,
            driver,
            unordered: [plain.instance(&stream)?, ordered.instance(&stream)?],
            pinned: [pinned(Backing::Driver)?, pinned(Backing::WriteCombined)?],
            ordered,
            plain,
            limit,
            current_pool: None,
            capture_guard: None,
            plain_used: Gauge::default(),
            pinned_used: Gauge::default(),
            has_freed_plain_early: false.into(),
            segments,
            retired: Mutex::default(),
        })
    }

    pub fn device(&self) -> &Device {
        self.ordered.device()
    }

    /// Asks the driver which of these pools, if any, serves `cuMemAllocAsync` on this device.
    pub fn find_current_pool(&mut self, pools: &FxHashMap<Handle, &'static Pool>) {
        // SAFETY: it writes a pool's handle.
        let current =
            fetch::<Handle>(|out| unsafe { real!(cuDeviceGetMemPool(out, self.ordinal)) });
        self.current_pool = current.and_then(|handle| pools.get(&handle).copied());
    }

    /// Memory that any stream may use from now on.
    pub fn alloc_plain(&self, len: usize) -> device_cache::Result<Buffer> {
        let [plain, paged] = &self.unordered;
        let may_spill = self.ordered.spill_limit() > 0;
        let (put_off, no_trim) = (may_spill.then(put_off_spill), self.retired.lock());
        let outcome = plain.alloc(len);
        drop((put_off, no_trim));
        let (buffer, may_be_busy) = match outcome {
            // Only pages can spill.
            Err(error) if may_spill && matches!(error.kind(), ErrorKind::OutOfMemory(_)) => {
                (paged.alloc(aligned(len))?, true)
            }
            outcome => (outcome?, self.has_freed_plain_early.load(Relaxed)),
        };
        // In a shortage, the cache makes our stream wait for the work of the memory's last owner.
        if may_be_busy {
            plain.stream().synchronize()?;
        }
        Ok(buffer)
    }

    /// Frees plain memory whose bytes must not serve again. With no `may_trim`, that is left to `trim_retired`.
    pub fn retire(&self, buffer: Buffer, may_trim: bool) {
        self.retired.lock().unwrap_or_else(PoisonError::into_inner).push(buffer);
        if may_trim {
            self.trim_retired();
        }
    }

    /// Makes a request, and again without the retired memory if that may be what it lacks.
    pub fn with_room<T>(
        &self,
        request: impl Fn() -> device_cache::Result<T>,
    ) -> device_cache::Result<T> {
        match request() {
            Err(error) if error.is_out_of_memory() && self.has_retired() => {
                self.trim_retired();
                request()
            }
            outcome => outcome,
        }
    }

    pub fn has_retired(&self) -> bool {
        self.retired.lock().is_ok_and(|retired| !retired.is_empty())
    }

    /// Gives that to the driver. No request can come between its free and the trim.
    pub fn trim_retired(&self) {
        let mut retired = self.retired.lock().unwrap_or_else(PoisonError::into_inner);
        if !retired.is_empty() {
            retired.clear();
            let _ = self.plain.trim();
        }
    }

    /// Whether `ptr` lies in plain or pinned memory that a cache holds. The driver takes all of that for live.
    pub fn holds(&self, ptr: u64) -> bool {
        self.segments.lock().contains(&ptr) || self.pinned.iter().any(|it| it.holds(ptr as usize))
    }

    /// The device memory that is held, and the part of that which a trim would release.
    pub fn reserved_and_idle(&self) -> (usize, usize) {
        let retired = self.retired.lock().map_or(0, |all| all.iter().map(Buffer::capacity).sum());
        let idle = self.ordered.releasable_bytes() + self.plain.releasable_bytes() + retired;
        (self.ordered.reserved_by_all_pools(), idle)
    }

    /// Follows a free that has waited for the device. Releasing plain memory waits for it too, which a
    /// later request must not have to do, as it would not alone. So no large share of the device is kept.
    pub fn limit_idle_plain(&self) {
        let most = self.device().total_memory().min(self.limit.unwrap_or(usize::MAX)) / 16;
        let idle = |held: Stats| held.reserved_bytes.saturating_sub(held.allocated_bytes);
        // The first question takes no lock.
        if self.plain.reserved_by_all_pools() > most && idle(self.plain.stats()) > most {
            let _ = self.plain.trim();
        }
    }

    /// Returns the idle device memory to the driver, and says whether there was any. It waits for its work.
    pub fn trim(&self) -> bool {
        self.trim_retired();
        [&self.ordered, &self.plain].map(|cache| cache.trim().unwrap_or(0)) != [0, 0]
    }

    /// Whether a trim would wait for nothing.
    pub fn is_idle(&self) -> bool {
        self.device().is_idle().unwrap_or(false)
    }
}

#[inline(always)]
pub fn aligned(len: usize) -> usize {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len)
}

impl Segments {
    fn lock(&self) -> MutexGuard<'_, RangeSet<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watcher for Segments {
    fn reserved(&self, it: &Reservation) {
        self.lock().extend((!it.is_mapped).then_some(it.ptr..it.ptr + it.len as u64));
    }

    fn releasing(&self, it: &Reservation) {
        self.lock().remove(it.ptr..it.ptr + it.len as u64);
    }

    fn first_spill(&self, first: &FirstSpill) {
        first.warn(std::env::current_exe().unwrap_or_default().display());
    }
}
