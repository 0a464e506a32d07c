//! The verdict on a request that vramp itself refused, from the figures that its trace has of that moment.

use vramp_snapshot::shortage::{self, Shortage};

use super::cause::Cause;
use crate::output::size;

/// The cache knew only the live bytes of the pool that refused. The trace has those of all its pools,
/// `live`, which no other pool could give up either.
pub fn with_all_live(shortage: Shortage, live: u64) -> Shortage {
    let on_device = live.saturating_sub(shortage.spilled);
    let elsewhere = on_device.saturating_sub(shortage.live).min(shortage.other_pools);
    Shortage {
        live: shortage.live + elsewhere,
        other_pools: shortage.other_pools - elsewhere,
        ..shortage
    }
}

pub fn cause(cause: shortage::Cause) -> Cause {
    match cause {
        shortage::Cause::TooLarge | shortage::Cause::TooMuchLive => Cause::TooMuchLive,
        shortage::Cause::Limit => Cause::Limit,
        shortage::Cause::OtherPools => Cause::KeptByPools,
        shortage::Cause::PendingFrees => Cause::PendingFrees,
        shortage::Cause::Fragmentation => Cause::Fragmentation,
    }
}

/// `device_total` is all the memory of the GPU.
pub fn reason(shortage: &Shortage, device_total: Option<u64>) -> String {
    let &Shortage { live, unjoinable, pending, other_pools, spilled, device_free, .. } = shortage;
    let seen = device_free.map(|free| free.saturating_add(shortage.held()));
    let outside = device_total.zip(seen).map_or(0, |(total, seen)| total.saturating_sub(seen));
    let unless_zero = [
        (unjoinable, "was free between live blocks, and could not be joined."),
        (pending, "was freed, but still waited for work on other streams."),
        (other_pools, "was idle in other pools."),
        (spilled, "had spilled to the host."),
        (outside, "of the GPU was held outside vramp: by contexts, libraries or other programs."),
    ];
    let mut sentences = vec![format!(
        "Live blocks held {} of the {} that vramp had reserved or could get from the device.",
        size(live),
        size(shortage.on_device())
    )];
    sentences.extend(shortage.limit.map(|limit| format!("Its limit was {}.", size(limit))));
    let known = unless_zero.into_iter().filter(|&(bytes, _)| bytes > 0);
    sentences.extend(known.map(|(bytes, what)| format!("{} {what}", size(bytes))));
    sentences.join(" ")
}
