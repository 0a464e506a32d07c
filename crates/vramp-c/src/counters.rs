//! Statistics, as C sees them.

/// A quantity that rises and falls. It will never gain a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counter {
    /// Its value now.
    pub current: u64,
    /// Its highest value since the peaks were reset. After calls of several threads have overlapped,
    /// that of device blocks may be low by one block, or by 1 MiB, for each thread.
    pub peak: u64,
    /// The sum of its rises since the totals were reset.
    pub added: u64,
    /// The sum of its falls.
    pub removed: u64,
}

/// The memory of some blocks, over the cache and all pools. It will never gain a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    /// Live blocks.
    pub blocks: Counter,
    /// The bytes that were asked for them.
    pub requested_bytes: Counter,
    /// The bytes that they occupy.
    pub allocated_bytes: Counter,
    /// Live blocks, and freed ones that a recorded stream may still use.
    pub active_blocks: Counter,
    /// The bytes that those occupy.
    pub active_bytes: Counter,
    /// Pages or segments got from the driver.
    pub pages: Counter,
    /// Their bytes.
    pub reserved_bytes: Counter,
}

/// A device's statistics. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct Stats {
    /// All blocks.
    pub all: Usage,
    /// Those of up to 1 MiB, and the pages that were got for them.
    pub small: Usage,
    /// The others.
    pub large: Usage,
    /// How often nothing was left to try but waiting for blocks that other streams still use.
    pub shortages: u64,
    /// Requests refused for lack of memory.
    pub refusals: u64,
    /// The bytes of pages that are asleep. They are not reserved, but their blocks count as live.
    pub sleeping_bytes: u64,
    /// The bytes of pages in host memory, in use or not. The same holds for them.
    pub spilled_bytes: u64,
    /// The most of those since the peaks were reset.
    pub peak_spilled_bytes: u64,
}

/// The idle ranges that share a page or a segment with a live block. It will never gain a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Unreleasable {
    /// Those that are kept for blocks of up to 1 MiB.
    pub small_ranges: u64,
    /// Their bytes.
    pub small_bytes: u64,
    /// The others.
    pub large_ranges: u64,
    /// Their bytes.
    pub large_bytes: u64,
}

/// How long some calls took, in microseconds. It will never gain a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Durations {
    /// How many they were since the totals were reset.
    pub count: u64,
    /// Their sum.
    pub total: u64,
    /// The shortest since the peaks were reset, or zero.
    pub min: u64,
    /// The longest.
    pub max: u64,
}

/// The statistics of pinned memory. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub struct HostStats {
    /// Live blocks.
    pub blocks: Counter,
    /// The bytes that were asked for them.
    pub requested_bytes: Counter,
    /// Pinned ranges.
    pub registrations: Counter,
    /// Their bytes.
    pub pinned_bytes: Counter,
    /// The calls that pinned memory.
    pub pinning: Durations,
    /// The calls that unpinned some.
    pub unpinning: Durations,
}

impl Durations {
    pub(crate) fn add(&mut self, duration: std::time::Duration) {
        let micros = (duration.as_micros() as u64).max(1);
        self.min = if self.max == 0 { micros } else { self.min.min(micros) };
        (self.count, self.total, self.max) =
            (self.count + 1, self.total + micros, self.max.max(micros));
    }
}

impl Counter {
    #[inline(always)]
    pub(crate) fn add(&mut self, amount: u64) {
        self.current += amount;
        self.added += amount;
        self.peak = self.peak.max(self.current);
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, amount: u64) {
        self.current -= amount;
        self.removed += amount;
    }

    pub(crate) fn set(&mut self, value: u64) {
        self.add(value.saturating_sub(self.current));
        self.remove(self.current - value);
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak = self.current;
    }

    pub(crate) fn reset_totals(&mut self) {
        (self.added, self.removed) = (0, 0);
    }
}

impl Stats {
    /// Changes the figures of all blocks, and of one class.
    #[inline(always)]
    pub(crate) fn change(&mut self, is_small: bool, change: impl Fn(&mut Usage)) {
        change(&mut self.all);
        change(if is_small { &mut self.small } else { &mut self.large });
    }

    pub(crate) fn counters(&mut self) -> impl Iterator<Item = &mut Counter> {
        [&mut self.all, &mut self.small, &mut self.large].into_iter().flat_map(|it| {
            let live = [&mut it.blocks, &mut it.requested_bytes, &mut it.allocated_bytes];
            let active = [&mut it.active_blocks, &mut it.active_bytes];
            live.into_iter().chain(active).chain([&mut it.pages, &mut it.reserved_bytes])
        })
    }
}

impl HostStats {
    pub(crate) fn reset_peaks(&mut self) {
        self.counters().into_iter().for_each(Counter::reset_peak);
        [&mut self.pinning, &mut self.unpinning]
            .into_iter()
            .for_each(|it| (it.min, it.max) = (0, 0));
    }

    pub(crate) fn reset_totals(&mut self) {
        self.counters().into_iter().for_each(Counter::reset_totals);
        [&mut self.pinning, &mut self.unpinning]
            .into_iter()
            .for_each(|it| (it.count, it.total) = (0, 0));
    }

    fn counters(&mut self) -> [&mut Counter; 4] {
        let Self { blocks, requested_bytes, registrations, pinned_bytes, .. } = self;
        [blocks, requested_bytes, registrations, pinned_bytes]
    }
}
