//! The figures of the driver's memory pools, whose allocations all come from one cache here.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use gpu_sys::lock::{BiasedLock, CurrentThread, rank};

/// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`.
pub const RELEASE_THRESHOLD: c_int = 4;
/// The driver grows a pool by multiples of this.
const STEP: u64 = 32 << 20;

/// Live bytes, and two of their peaks.
#[derive(Default)]
pub struct Gauge(BiasedLock<rank::Leaf, Readings>);

#[derive(Default)]
struct Readings {
    now: u64,
    /// Since the program last reset it.
    peak: u64,
    /// Since the janitor last looked.
    recent_peak: u64,
}

/// A pool of one device's memory. The handle that the program has is a real, empty pool's.
#[derive(Default)]
pub struct Pool {
    pub handle: AtomicUsize,
    pub ordinal: c_int,
    pub used: Gauge,
    /// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`, or the size of a later `cuMemPoolTrimTo`.
    pub keeps: AtomicU64,
    /// Cleared once other devices are given access, which the driver grants pool by pool.
    pub is_served: AtomicBool,
}

impl Gauge {
    #[inline(always)]
    pub fn add(&self, bytes: u64) {
        self.change(|it| {
            it.now += bytes;
            (it.peak, it.recent_peak) = (it.peak.max(it.now), it.recent_peak.max(it.now));
        });
    }

    #[inline(always)]
    pub fn sub(&self, bytes: u64) {
        self.change(|it| it.now -= bytes);
    }

    pub fn now(&self) -> u64 {
        self.0.with(|it| it.now)
    }

    pub fn peak(&self) -> u64 {
        self.0.with(|it| it.peak.max(it.now))
    }

    pub fn reset_peak(&self) {
        self.0.with(|it| it.peak = 0);
    }

    pub fn take_recent_peak(&self) -> u64 {
        self.0.with(|it| std::mem::replace(&mut it.recent_peak, it.now))
    }

    #[inline(always)]
    fn change(&self, body: impl FnOnce(&mut Readings)) {
        CurrentThread::with_index(
            #[inline(always)]
            |thread| self.0.with_as(thread, body),
        );
    }
}

impl Pool {
    /// A pool is never dropped, so that its blocks need no count of references. One of the `ended` is used
    /// again once its last block has gone.
    pub fn new(handle: usize, ordinal: c_int, ended: &mut Vec<&'static Self>) -> &'static Self {
        let spare = ended.extract_if(.., |it| it.ordinal == ordinal && it.used.now() == 0).next();
        let pool =
            spare.unwrap_or_else(|| Box::leak(Box::new(Self { ordinal, ..Self::default() })));
        pool.handle.store(handle, Relaxed);
        pool.is_served.store(true, Relaxed);
        pool.used.reset_peak();
        pool
    }

    /// What the driver's own pool would hold after a synchronisation.
    pub fn reserved(&self) -> u64 {
        self.used.peak().min(self.keeps.load(Relaxed)).max(self.used.now()).next_multiple_of(STEP)
    }

    pub fn peak_reserved(&self) -> u64 {
        self.used.peak().next_multiple_of(STEP)
    }
}
