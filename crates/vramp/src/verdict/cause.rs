//! Telling why a request was refused from the state of memory at that moment.

use vramp_trace::{Region, State};

use crate::idle::{Idle, spans_by_kind};

const MIB: u64 = 1 << 20;
/// `cudaMalloc` cannot get the last few MiB that `cudaMemGetInfo` reports.
const DRIVER_MARGIN: u64 = 4 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    TooMuchLive,
    Fragmentation,
    PendingFrees,
    KeptByPools,
    Limit,
    /// The file says too little.
    Unknown,
}

/// What a file says about the moment of a refusal.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub bytes: u64,
    pub is_in_private_pool: bool,
    /// What the live blocks were asked for.
    pub live: u64,
    /// Only a snapshot has this.
    pub memory: Option<Memory>,
    /// All the memory of the GPU, which only a recorded trace has.
    pub device_total: Option<u64>,
}

/// The memory of the allocator that refused, and what was left on its device.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub reserved: u64,
    pub idle: Idle,
    /// The longest free range that there would be if the pending frees completed.
    pub longest_after_pending: u64,
    /// Free in private pools other than that of the request, which no allocator may lend to it.
    pub kept_by_pools: u64,
    pub device_free: u64,
}

impl Memory {
    /// `own_pool` is the private pool of the request.
    pub fn new(regions: &[Region], device_free: u64, own_pool: Option<&str>) -> Self {
        let mut this = Self { device_free, ..Self::default() };
        for region in regions {
            let is_kept = region.pool.as_deref().is_some_and(|pool| Some(pool) != own_pool);
            let mut run = 0;
            for (kind, span) in spans_by_kind(region) {
                this.reserved += span.size;
                this.idle.add(kind, span.size);
                if is_kept && span.state == State::Free {
                    this.kept_by_pools += span.size;
                }
                run = if span.state == State::Live { 0 } else { run + span.size };
                this.longest_after_pending = this.longest_after_pending.max(run);
            }
        }
        this
    }

    /// What the allocator held or saw free.
    pub fn total(&self) -> u64 {
        self.reserved.saturating_add(self.device_free)
    }
}

impl Facts {
    /// By how much the live blocks and the request together exceed `room`.
    pub fn missing_in(&self, room: u64) -> u64 {
        self.live.saturating_add(self.bytes).saturating_sub(room)
    }

    /// The most that PyTorch asks the driver for to serve the request, with expandable segments or without.
    pub fn segment_bytes(&self) -> u64 {
        let step = if self.bytes <= MIB { 2 * MIB } else { 20 * MIB };
        self.bytes.checked_next_multiple_of(step).unwrap_or(u64::MAX)
    }

    /// All the memory that the program could have had.
    pub fn total(&self) -> Option<u64> {
        self.memory.map(|memory| memory.total()).or(self.device_total)
    }

    /// Zero if the total is unknown.
    pub fn missing_on_device(&self) -> u64 {
        self.total().map_or(0, |total| self.missing_in(total))
    }

    /// Whether the request would not fit even with nothing live.
    pub fn is_too_large(&self) -> bool {
        self.total().is_some_and(|total| self.bytes > total)
    }

    pub fn cause(&self) -> Cause {
        if self.missing_on_device() > 0 {
            return Cause::TooMuchLive;
        }
        let Some(memory) = self.memory else { return Cause::Unknown };
        let Memory { idle, device_free, longest_after_pending, kept_by_pools, .. } = memory;
        let needs_pending = self.missing_in(memory.total() - idle.pending) > 0
            || (idle.longest < self.bytes && self.bytes <= longest_after_pending);
        if device_free >= self.segment_bytes().saturating_add(DRIVER_MARGIN) {
            Cause::Limit
        } else if needs_pending {
            Cause::PendingFrees
        } else if self.missing_in(memory.total() - kept_by_pools) > 0 {
            Cause::KeptByPools
        } else if device_free >= self.bytes && idle.free() < self.bytes {
            // The device had too little for a whole segment, and the cache could not have made it up.
            Cause::TooMuchLive
        } else {
            Cause::Fragmentation
        }
    }
}
