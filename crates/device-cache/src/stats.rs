//! Statistics, and the counters behind them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A cache's figures at one point. Sizes are in bytes.
///
/// Peaks of requested and allocated bytes are exact with one stream or with
/// [`Config::exact_peaks`](crate::Config::exact_peaks) or while recording, and otherwise lower bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The sum of the lengths of live buffers.
    pub requested_bytes: usize,
    /// The highest `requested_bytes`.
    pub peak_requested_bytes: usize,
    /// What live buffers occupy, after the strategy's rounding.
    pub allocated_bytes: usize,
    /// The highest `allocated_bytes`.
    pub peak_allocated_bytes: usize,
    /// Device memory held, in use or not.
    pub reserved_bytes: usize,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: usize,
    /// Memory that is asleep. It is not reserved, but its buffers still count as live.
    pub sleeping_bytes: usize,
    /// Host pages held, in use or not. They are not reserved, but their buffers count as live.
    pub spilled_bytes: usize,
    /// The highest `spilled_bytes`.
    pub peak_spilled_bytes: usize,
    /// Live buffers.
    pub live_buffers: usize,
    /// Buffers ever allocated.
    pub allocations: u64,
    /// Pages, segments or other allocations got from the driver and not yet released. Sleeping pages count.
    pub driver_allocations: usize,
    /// Driver calls that got, mapped or returned memory or addresses.
    pub driver_calls: u64,
    /// How often an idle page was mapped at a new address, to join it with others.
    pub pages_moved: u64,
    /// Requests refused for lack of memory.
    pub out_of_memory: u64,
}

/// Tells a process's graph pools apart. It is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct PoolId(u64);

impl PoolId {
    /// The number by which a [snapshot](crate::snapshot::PoolKind::Private) names the pool.
    pub fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// A graph pool's figures at one moment. The pool is deleted when both `users` and
/// `driver_allocations` are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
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
    /// Memory that is asleep, and so not reserved.
    pub sleeping_bytes: usize,
    /// Host pages held, which are not reserved either.
    pub spilled_bytes: usize,
    /// What live buffers occupy, in bytes.
    pub allocated_bytes: usize,
    /// The highest `allocated_bytes`.
    pub peak_allocated_bytes: usize,
    /// Live buffers, with those that only a graph keeps.
    pub live_buffers: usize,
}

impl PoolStats {
    pub(crate) fn is_deleted(&self) -> bool {
        self.users + self.driver_allocations == 0
    }
}

/// A number of bytes and its peak, which any thread may read.
#[derive(Debug, Default)]
pub(crate) struct Gauge {
    now: AtomicU64,
    peak: AtomicU64,
}

impl Gauge {
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    #[inline(always)]
    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    /// For a gauge whose writers hold a lock, which spares them an atomic operation.
    #[inline(always)]
    pub fn add_locked(&self, bytes: u64) {
        let now = self.now() + bytes;
        self.now.store(now, Relaxed);
        if now > self.peak() {
            self.peak.store(now, Relaxed);
        }
    }

    #[inline(always)]
    pub fn sub_locked(&self, bytes: u64) {
        self.now.store(self.now() - bytes, Relaxed);
    }

    pub fn add_shared(&self, bytes: u64) {
        self.raise_peak(self.now.fetch_add(bytes, Relaxed) + bytes);
    }

    pub fn sub_shared(&self, bytes: u64) {
        self.now.fetch_sub(bytes, Relaxed);
    }

    pub fn raise_peak(&self, bytes: u64) {
        if bytes > self.peak() {
            self.peak.fetch_max(bytes, Relaxed);
        }
    }

    pub fn reset_peak(&self) {
        self.peak.store(0, Relaxed);
        self.raise_peak(self.now());
    }
}

/// What live buffers take.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub requested: Gauge,
    pub allocated: Gauge,
}

impl Usage {
    #[inline(always)]
    pub fn add_locked(&self, len: usize, size: u64) {
        self.requested.add_locked(len as u64);
        self.allocated.add_locked(size);
    }

    #[inline(always)]
    pub fn sub_locked(&self, len: usize, size: u64) {
        self.requested.sub_locked(len as u64);
        self.allocated.sub_locked(size);
    }

    pub fn add_shared(&self, len: usize, size: u64) {
        self.requested.add_shared(len as u64);
        self.allocated.add_shared(size);
    }

    pub fn sub_shared(&self, len: usize, size: u64) {
        self.requested.sub_shared(len as u64);
        self.allocated.sub_shared(size);
    }

    pub fn reset_peaks(&self) {
        self.requested.reset_peak();
        self.allocated.reset_peak();
    }
}
