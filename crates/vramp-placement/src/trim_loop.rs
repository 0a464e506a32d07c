//! Noticing a program that trims in a loop, as one that calls `empty_cache` after every step does.
//!
//! Its pages go back to the driver so soon that the time for making and releasing them matters most.

use crate::request::MIB;

/// Releasing more than this, or than a quarter of the pool, between two misses counts as a trim, also in a shortage.
const LEAST_TRIM: u64 = 256 * MIB;
/// A trim comes early if there was less than one allocation since the last, for so many bytes that that released.
const BYTES_PER_ALLOCATION: u64 = MIB;
/// After more trims than this, each early for the one before, the program is taken to trim in a loop.
const TRIMS_OF_A_LOOP: u32 = 2;
/// A trim is *thorough* if it releases at least this many times the idle bytes that it has to leave.
const RELEASED_PER_BYTE_LEFT: u64 = 16;
/// A loop stitches once it is within this of its last peak, and more than this above what its demand justifies.
const TOLERANCE: u64 = 160 * MIB;
/// A large pool may go further above its demand, by this share of it.
const TOLERATED_SHARE: u64 = 256;

/// What a pool has seen of its trims. A *round* is the time between two.
#[derive(Debug, Default)]
pub(crate) struct TrimLoop {
    /// For so many more allocations, another trim is early.
    early_for: u64,
    trims_in_a_row: u32,
    released_since_miss: u64,
    /// The most bytes that the pool has had in this round, and in the one before.
    peak: u64,
    last_peak: u64,
    idle_after_trim: u64,
    thorough_in_a_row: u32,
}

impl TrimLoop {
    /// Notes that the pool has grown to `reserved` bytes.
    pub fn note_growth(&mut self, reserved: u64) {
        self.peak = self.peak.max(reserved);
    }

    pub fn note_release(&mut self, bytes: u64) {
        self.released_since_miss += bytes;
    }

    pub fn note_idle_after_trim(&mut self, bytes: u64) {
        self.idle_after_trim = bytes;
    }

    /// Notes a large request that no hole holds, in a pool that has `placed` so many blocks since the last such.
    pub fn note_miss(&mut self, placed: u64) {
        self.early_for = self.early_for.saturating_sub(placed);
        let released = std::mem::take(&mut self.released_since_miss);
        if released > LEAST_TRIM.min(self.peak / 4) {
            let is_early = self.early_for > 0;
            self.trims_in_a_row = if is_early { self.trims_in_a_row.saturating_add(1) } else { 1 };
            self.early_for = released / BYTES_PER_ALLOCATION;
            let is_thorough = self.idle_after_trim <= released / RELEASED_PER_BYTE_LEFT;
            self.thorough_in_a_row =
                if is_thorough { self.thorough_in_a_row.saturating_add(1) } else { 0 };
            self.last_peak = std::mem::take(&mut self.peak);
        }
    }

    /// Whether the program is in such a loop. One that runs on, or grows beyond what it had, has left it.
    fn is_running(&self) -> bool {
        self.trims_in_a_row > TRIMS_OF_A_LOOP
            && self.early_for > 0
            && self.peak <= self.last_peak + self.last_peak / 16
    }

    /// Whether to grow to `reserved` bytes rather than make an alias, which the next trim would unmap. Only
    /// where the pool nears its peak, and is far above the `ceiling` that its demand justifies, does an alias pay.
    pub fn prefers_growth_to(&self, reserved: u64, ceiling: u64) -> bool {
        let above_demand = ceiling + TOLERANCE + ceiling / TOLERATED_SHARE;
        let tolerated = above_demand.max(self.last_peak.saturating_sub(TOLERANCE));
        self.is_running() && reserved <= tolerated
    }

    /// Whether the loop is running and its last trims were thorough. Few of its blocks outlive a trim
    /// in the middle of a page then, so full pages would keep only a little more.
    pub fn is_thorough(&self) -> bool {
        self.is_running() && self.thorough_in_a_row > TRIMS_OF_A_LOOP
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEAK: u64 = 40_000 * MIB;

    fn after_three_trims(allocations_between: u64) -> TrimLoop {
        let mut trims = TrimLoop::default();
        for _ in 0..3 {
            trims.note_growth(PEAK);
            trims.note_release(2000 * MIB);
            // A small block may need a page before any large one misses.
            trims.note_growth(PEAK - 1998 * MIB);
            trims.note_miss(allocations_between);
        }
        trims
    }

    #[test]
    fn only_trims_in_quick_succession_count_as_a_loop() {
        assert!(after_three_trims(100).is_running());
        assert!(!after_three_trims(10_000).is_running());
    }

    #[test]
    fn a_program_leaves_the_loop_by_running_on_or_by_growing() {
        let [mut runs_on, mut grows] = [100; 2].map(after_three_trims);
        runs_on.note_miss(100_000);
        grows.note_growth(PEAK + PEAK / 10);
        assert!(!runs_on.is_running() && !grows.is_running());
    }
}
