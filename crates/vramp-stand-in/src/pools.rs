//! The figures of the driver's memory pools, whose allocations all come from one cache here.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The driver grows a pool by multiples of this.
const STEP: u64 = 32 << 20;

/// Live bytes, and two of their peaks.
#[derive(Default)]
pub struct Gauge {
    now: AtomicU64,
    /// Since the program last reset it.
    peak: AtomicU64,
    /// Since the janitor last looked.
    recent_peak: AtomicU64,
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
        let now = self.now.fetch_add(bytes, Relaxed) + bytes;
        for peak in [&self.peak, &self.recent_peak] {
            if now > peak.load(Relaxed) {
                peak.fetch_max(now, Relaxed);
            }
        }
    }

    #[inline(always)]
    pub fn sub(&self, bytes: u64) {
        self.now.fetch_sub(bytes, Relaxed);
    }

    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed).max(self.now())
    }

    pub fn reset_peak(&self) {
        self.peak.store(0, Relaxed);
    }

    pub fn take_recent_peak(&self) -> u64 {
        self.recent_peak.swap(self.now(), Relaxed).max(self.now())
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
