//! Whether cold memory will fit on the device when the other, *hot* memory is at its peak again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The forecast is raised by one part in this many, for the holes among the blocks.
const MARGIN: u64 = 48;

/// The figures of one cache with all its pools.
#[derive(Debug, Default)]
pub(crate) struct Forecast {
    /// As seen at misses, on the device and on the host together.
    hot_peak: AtomicU64,
    cold: AtomicU64,
    cold_on_device: AtomicU64,
    has_had_cold: AtomicBool,
}

/// Counts one cold buffer until it is dropped.
#[derive(Debug)]
pub(crate) struct ColdCount {
    forecast: Arc<Forecast>,
    bytes: u64,
    on_device: u64,
}

impl Forecast {
    /// Notes that `live` bytes are in use, hot and cold.
    pub fn observe(&self, live: u64) {
        self.hot_peak.fetch_max(live.saturating_sub(self.cold.load(Relaxed)), Relaxed);
    }

    /// How many of `capacity` bytes are left for more cold memory. The program needs `live` bytes now or
    /// soon, hot and cold, and has `spilled` bytes of host pages.
    pub fn room_for_cold(&self, capacity: u64, live: u64, spilled: u64) -> u64 {
        let cold = self.cold.load(Relaxed);
        let hot = live.saturating_sub(cold).max(self.hot_peak.load(Relaxed));
        // Some that were placed on the host may have been moved since.
        let on_device = self.cold_on_device.load(Relaxed).max(cold.saturating_sub(spilled));
        let taken = hot.saturating_add(hot / MARGIN + on_device);
        capacity.saturating_sub(taken)
    }

    pub fn count(self: &Arc<Self>, bytes: u64, on_device: u64) -> ColdCount {
        self.cold.fetch_add(bytes, Relaxed);
        self.cold_on_device.fetch_add(on_device, Relaxed);
        self.has_had_cold.store(true, Relaxed);
        ColdCount { forecast: self.clone(), bytes, on_device }
    }

    /// A trim after the last cold buffer has gone ends a job, whose peak says nothing of the next one's.
    /// Any other trim may fall between a job's peak and its first cold buffer.
    pub fn note_trim(&self) {
        if self.cold.load(Relaxed) == 0 && self.has_had_cold.swap(false, Relaxed) {
            self.hot_peak.store(0, Relaxed);
        }
    }
}

impl Drop for ColdCount {
    fn drop(&mut self) {
        self.forecast.cold.fetch_sub(self.bytes, Relaxed);
        self.forecast.cold_on_device.fetch_sub(self.on_device, Relaxed);
    }
}
