//! Why a cache refused a request, and what would help. Its errors and the report of its trace both say this.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// Where a cache's memory was when it refused a request, in bytes. A trace has it in the row `refuse`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortage {
    /// Held by live blocks of the pool that refused.
    pub live: u64,
    /// Idle in that pool.
    pub cached: u64,
    /// The part of that in pages or segments that also hold a live block.
    pub unjoinable: u64,
    /// Freed, but other streams may still use it.
    pub pending: u64,
    /// Reserved by the cache's other pools.
    pub other_pools: u64,
    /// Free on the device, if the driver would say.
    pub device_free: Option<u64>,
    /// What the cache leaves free on the device for others.
    pub headroom: u64,
    /// The cache's limit.
    pub limit: Option<u64>,
    /// In host pages, which no other figure here counts.
    pub spilled: u64,
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It alone exceeds what the device could give.
    TooLarge,
    /// With the live blocks, it does.
    TooMuchLive,
    /// The cache's limit is below that.
    Limit,
    /// It fits only with memory of other pools.
    OtherPools,
    /// It fits only with the pending frees.
    PendingFrees,
    /// Enough is idle, but it cannot be joined.
    Fragmentation,
}

impl Cause {
    /// In a few words.
    pub fn title(self) -> &'static str {
        match self {
            Self::TooLarge => "too large a request",
            Self::TooMuchLive => "too much live memory",
            Self::Limit => "a limit",
            Self::OtherPools => "memory kept by other pools",
            Self::PendingFrees => "pending frees",
            Self::Fragmentation => "fragmentation",
        }
    }
}

impl Shortage {
    /// As a trace has it.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// What all the cache's pools held on the device.
    pub fn held(&self) -> u64 {
        sum([self.live, self.cached, self.pending, self.other_pools])
    }

    /// The most that the device could have given the cache, whatever its limit.
    pub fn on_device(&self) -> u64 {
        sum([self.held(), self.device_free.unwrap_or(0).saturating_sub(self.headroom)])
    }

    /// The most that the cache could have had.
    pub fn room(&self) -> u64 {
        self.on_device().min(self.limit.unwrap_or(u64::MAX))
    }

    /// Why `requested` bytes were refused, and a sentence on what would help.
    pub fn verdict(&self, requested: u64) -> (Cause, String) {
        let (on_device, needed) = (self.on_device(), sum([self.live, requested]));
        // Where the driver would not say what is free, a limit is the likelier cause.
        let device_is_short =
            needed > on_device && (self.device_free.is_some() || self.limit.is_none());
        if device_is_short && self.device_free.is_some() && requested > self.room() {
            let all = ByteSize(self.room());
            (Cause::TooLarge, format!("It exceeds all {all} that there is, so check its shape."))
        } else if device_is_short {
            let missing = ByteSize(needed - self.room());
            let spill = spill_gib(sum([missing.0, self.spilled]));
            let advice = format!(
                "Keep {missing} less live, or let it spill with VRAMP_CONF=spill:{spill}GiB."
            );
            (Cause::TooMuchLive, advice)
        } else if let Some(limit) =
            self.limit.filter(|&limit| limit < on_device || self.device_free.is_none())
        {
            let joinable = self.cached.saturating_sub(self.unjoinable);
            let wanted = ByteSize(sum([self.held(), requested]).max(limit) - joinable);
            (Cause::Limit, format!("Raise it to about {wanted}, or keep less live."))
        } else if self.other_pools > 0 && sum([needed, self.other_pools]) > on_device {
            (Cause::OtherPools, "Delete the graphs or pools that are no longer needed.".into())
        } else if self.pending > 0 && sum([needed, self.other_pools, self.pending]) > on_device {
            (
                Cause::PendingFrees,
                "Synchronize the streams that used the freed blocks first.".into(),
            )
        } else {
            (
                Cause::Fragmentation,
                "Allocate the blocks that live long together, before the others.".into(),
            )
        }
    }
}

/// The setting `spill` for a job that lacks `missing` bytes. Holes on both sides take a quarter more at most.
pub fn spill_gib(missing: u64) -> u64 {
    missing.saturating_add(missing / 4).div_ceil(1 << 30)
}

/// The figures may come from a file, and so be of any size.
fn sum<const N: usize>(figures: [u64; N]) -> u64 {
    figures.into_iter().fold(0, u64::saturating_add)
}
