//! The figures of a cache and all its pools together, as a server exports them.

use crate::cache::DeviceCache;
use crate::pool::{Pool, stats_of_undeleted};
use crate::stats::{PoolStats, Stats};

/// The figures of a cache and all its pools. They are read one pool after another, while other threads go on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Metrics {
    /// The device's ordinal.
    pub device: usize,
    /// The limit over all pools, as it is now.
    pub limit_bytes: Option<usize>,
    /// Device memory held by all pools, in use or not.
    pub reserved_bytes: usize,
    /// What live buffers occupy in all pools.
    pub allocated_bytes: usize,
    /// Freed, but held back for another stream that was declared to use it and may not have finished.
    pub pending_bytes: usize,
    /// Memory of all pools that is asleep.
    pub sleeping_bytes: usize,
    /// Host pages held by all pools.
    pub spilled_bytes: usize,
    /// Requests that any pool has refused for lack of memory, as long as that pool exists.
    pub out_of_memory: u64,
    /// The cache itself, and then its named pools, the oldest first. A dropped pool stays while it has a buffer.
    pub pools: Vec<PoolMetrics>,
    /// The graph pools that were made from any of those.
    pub graph_pools: Vec<PoolStats>,
}

/// The figures of the cache itself, or of one named pool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PoolMetrics {
    /// `None` for the cache itself.
    pub name: Option<String>,
    /// Its own [`Config::limit`](crate::Config::limit).
    pub limit_bytes: Option<usize>,
    /// Its part of [`Metrics::pending_bytes`].
    pub pending_bytes: usize,
    /// The rest.
    pub stats: Stats,
}

impl DeviceCache {
    /// The figures of all pools that share this one's limit. It never waits. In a forked child it is empty.
    pub fn metrics(&self) -> Metrics {
        if self.check_not_forked().is_err() {
            return Metrics::default();
        }
        let group = &self.pool().group;
        self.device().poll_deferred();
        let pools = Vec::from_iter(group.pools().iter().map(|pool| PoolMetrics::of(pool)));
        let graph_pools = stats_of_undeleted(&group.members());
        let sum = |of_pool: fn(&Stats) -> usize, of_graphs: fn(&PoolStats) -> usize| {
            pools.iter().map(|it| of_pool(&it.stats)).chain(graph_pools.iter().map(of_graphs)).sum()
        };
        let limit = group.budget.limit();
        Metrics {
            device: self.device().ordinal(),
            limit_bytes: (limit < u64::MAX).then_some(limit as usize),
            reserved_bytes: sum(|it| it.reserved_bytes, |it| it.reserved_bytes),
            allocated_bytes: sum(|it| it.allocated_bytes, |it| it.allocated_bytes),
            pending_bytes: pools.iter().map(|it| it.pending_bytes).sum(),
            sleeping_bytes: sum(|it| it.sleeping_bytes, |it| it.sleeping_bytes),
            spilled_bytes: sum(|it| it.spilled_bytes, |it| it.spilled_bytes),
            out_of_memory: pools.iter().map(|it| it.stats.out_of_memory).sum(),
            pools,
            graph_pools,
        }
    }
}

impl PoolMetrics {
    fn of(pool: &Pool) -> Self {
        Self {
            name: pool.name.as_deref().map(String::from),
            limit_bytes: pool.config.limit,
            pending_bytes: pool.bytes_held_for_other_streams(),
            stats: pool.stats(),
        }
    }
}
