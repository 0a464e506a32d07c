//! What a cache and its named and graph pools share.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_sys::DevicePtr;
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{PendingFrees, Timeline};
use vramp_pages::Budget;

use super::{Awaiters, GroupMember, Pool, Spill};
use crate::config::Config;
use crate::stats::PoolId;

/// A buffer that a framework has freed, and that streams which the cache cannot see may still use.
/// Dropping it frees the buffer.
pub trait DeferredFree: Any + Send {
    /// The buffer's address.
    fn ptr(&self) -> DevicePtr;

    /// The graph pool that its memory is of, if it is not the cache's.
    fn graph_pool(&self) -> Option<PoolId>;
}

/// Pools under one limit. One that runs short takes memory from the others.
pub struct PoolGroup {
    pub(crate) budget: Arc<Budget>,
    pub(crate) spill: Option<Spill>,
    pools: Mutex<rank::Leaf, Vec<Weak<Pool>>>,
    members: Mutex<rank::Leaf, Vec<Weak<dyn GroupMember>>>,
    /// Those of its graph pools that a capture must prepare.
    pub awaiters: Arc<Awaiters>,
    /// Each miss polls these, a shortage waits for them, and a refusal reports them as pending.
    pub deferred_frees: PendingFrees<Box<dyn DeferredFree>>,
    pub(super) defers_frees: AtomicBool,
    pub(super) has_driver_pool: AtomicBool,
    pub(super) shortages: AtomicU64,
}

impl PoolGroup {
    pub(super) fn new(config: &Config) -> Arc<Self> {
        let limit = config.limit.map_or(u64::MAX, |limit| limit as u64);
        let (pools, members, deferred_frees, defers_frees, has_driver_pool, shortages) =
            Default::default();
        let budget = Budget::new(limit, config.headroom as u64);
        Arc::new(Self {
            budget,
            spill: Spill::new(config),
            pools,
            members,
            awaiters: Arc::default(),
            deferred_frees,
            defers_frees,
            has_driver_pool,
            shortages,
        })
    }

    /// Lets trims, shortages, statistics and snapshots cover a graph pool for as long as it lives.
    pub fn add_member(&self, member: Weak<dyn GroupMember>) {
        add_to(&self.members, member);
    }

    /// Drops `value` once the work that `users` have been given so far has finished.
    ///
    /// Each gets an event now. The cache would record one only at its next miss, and under a framework
    /// for the whole device, so a loop on a busy GPU would keep growing. Returns the serial of the entry.
    pub fn defer_free(
        &self,
        value: Box<dyn DeferredFree>,
        bytes: u64,
        users: &[Arc<Timeline>],
    ) -> u64 {
        self.defers_frees.store(true, Relaxed);
        self.deferred_frees.push(value, bytes, users)
    }

    /// Never waits. After a failure the buffers stay pending.
    pub fn poll_deferred_frees(&self) {
        let _ = self.deferred_frees.poll();
    }

    /// How many requests have had nothing left to try but a wait for deferred frees, or the callback.
    pub fn shortages(&self) -> u64 {
        self.shortages.load(Relaxed)
    }

    /// Records events behind all freed memory, which cannot be done on a stream once it is captured.
    pub fn mark_freed_memory(&self) {
        self.pools().iter().for_each(|pool| pool.mark_freed_memory());
        self.awaiters.mark_awaited_work();
    }

    /// The bytes of the live buffers in all its pools.
    pub(super) fn allocated_bytes(&self) -> u64 {
        let general: u64 = self.pools().iter().map(|it| it.state().allocated()).sum();
        general + self.members().iter().map(|it| it.stats().allocated_bytes as u64).sum::<u64>()
    }

    pub(super) fn add(&self, pool: &Arc<Pool>) {
        self.has_driver_pool.fetch_or(pool.placer.outside().is_some(), Relaxed);
        add_to(&self.pools, Arc::downgrade(pool));
    }

    pub(crate) fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn members(&self) -> Vec<Arc<dyn GroupMember>> {
        self.members.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Dead entries go only when the list would have to grow, so that adding takes constant time on average.
pub(super) fn add_to<T: ?Sized>(list: &Mutex<rank::Leaf, Vec<Weak<T>>>, new: Weak<T>) {
    let mut list = list.lock();
    if list.len() == list.capacity() {
        list.retain(|it| it.strong_count() > 0);
        let live = list.len();
        list.reserve(live);
    }
    list.push(new);
}

impl std::fmt::Debug for PoolGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PoolGroup").field(&self.budget).finish()
    }
}
