//! How much of the pool is in use, summed over its shards.

use super::State;
use crate::shard::Shard;

impl State {
    /// Reserved, and in no live buffer.
    pub(super) fn idle_bytes(&self) -> u64 {
        self.pages().reserved().saturating_sub(self.allocated_on_device())
    }

    pub(super) fn allocated(&self) -> u64 {
        if self.is_usage_exact {
            return self.usage.allocated.now();
        }
        self.shards.iter().map(|shard| shard.usage.allocated.now()).sum()
    }

    /// The part of that which was placed on the host, even if it has been moved since.
    pub(super) fn spilled_live(&self) -> u64 {
        self.shards.iter().map(|shard| shard.spilled.now()).sum()
    }

    /// The allocated bytes that are not on the host.
    pub(super) fn allocated_on_device(&self) -> u64 {
        if self.pages().spilled() == 0 {
            return self.allocated();
        }
        self.allocated().saturating_sub(self.spilled_live().min(self.pages().spilled()))
    }

    /// How many buffers the pool has ever placed.
    pub(super) fn placed(&self) -> u64 {
        self.placed_by_retired + self.shards.iter().map(|shard| shard.placed()).sum::<u64>()
    }

    /// The most bytes that have been live, if `len` more are now. Between sweeps it may be low.
    pub(super) fn demand_with(&self, len: u64) -> u64 {
        let now = if self.sweeps.is_sweeping() {
            self.allocated_on_device()
        } else {
            self.sweeps.allocated
        };
        self.demand.max(now + len)
    }

    /// Whether the pool has grown by more than a 64th since the shards were summed. A peak is then likely.
    pub(super) fn has_outgrown_sample(&self) -> bool {
        self.pages().reserved() > self.sweeps.most_reserved + self.sweeps.most_reserved / 64
    }

    /// As `placed`, but as of the last sweep.
    pub(super) fn placed_by_last_sweep(&self) -> u64 {
        if self.sweeps.is_sweeping() { self.placed() } else { self.sweeps.placed }
    }

    pub(super) fn requested(&self) -> u64 {
        self.shards.iter().map(|shard| shard.usage.requested.now()).sum()
    }

    /// Raises the peaks to the present sums over all shards.
    pub(super) fn sample_usage(&mut self) {
        let on_device = self.allocated_on_device();
        self.demand = self.demand.max(on_device);
        (self.sweeps.allocated, self.sweeps.placed) = (on_device, self.placed_by_last_sweep());
        self.sweeps.most_reserved = self.sweeps.most_reserved.max(self.pages().reserved());
        // Other threads may change the shards while they are summed, so exact peaks ignore this.
        if !self.is_usage_exact {
            self.usage.allocated.raise_peak(self.allocated());
            self.usage.requested.raise_peak(self.requested());
        }
    }

    pub(super) fn note_peaks_of(&self, shard: &Shard) {
        self.usage.requested.raise_peak(shard.usage.requested.peak());
        self.usage.allocated.raise_peak(shard.usage.allocated.peak());
    }
}
