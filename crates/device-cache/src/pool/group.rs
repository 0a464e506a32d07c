//! What a cache and its named and graph pools share.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpu_sys::DevicePtr;
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{PendingFrees, Timeline};
use vramp_pages::Budget;

use super::host_waits::timelines_of_freed_memory;
use super::{GraphPoolList, GroupMember, Pool, Spill};
use crate::config::Config;
use crate::shard::{DirtyList, Visitor};
use crate::stats::PoolId;
use crate::weak_list::WeakList;

/// A buffer that a framework has freed, and that streams which the cache cannot see may still use.
/// Dropping it frees the buffer.
pub trait DeferredFree: Any + Send {
    /// The buffer's address.
    fn ptr(&self) -> DevicePtr;

    /// The graph pool that its memory is of, if it is not the cache's.
    fn graph_pool(&self) -> Option<PoolId>;
}

/// What orders the launches of one graph pool.
pub trait Awaiter: Send + Sync {
    /// Records events behind the work that the next launch must follow.
    fn mark_awaited_work(&self);
}

/// The graph pools whose next launch must follow work that may be unfinished. No event can be recorded
/// behind that work once its stream is captured, so each capture begins by recording them.
pub type Awaiters = GraphPoolList<dyn Awaiter>;

/// Pools under one limit. One that runs short takes memory from the others.
pub struct PoolGroup {
    pub(crate) budget: Arc<Budget>,
    pub(crate) spill: Option<Spill>,
    pools: WeakList<Pool>,
    pub(super) members: GraphPoolList<dyn GroupMember>,
    pub(super) dirty_for_captures: Arc<DirtyList>,
    /// Held while those are marked, so that no other thread's capture begins before the last one is.
    marking: Mutex<rank::Pool, ()>,
    /// Set if a capture must mark the clean shards' streams too. A framework's graphs may use any freed
    /// memory, and a pressure callback may free a buffer on a stream that is captured by then.
    marks_every_stream: AtomicBool,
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
            dirty_for_captures: Arc::default(),
            marking: Mutex::default(),
            marks_every_stream: AtomicBool::new(false),
            awaiters: Arc::default(),
            deferred_frees,
            defers_frees,
            has_driver_pool,
            shortages,
        })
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
        if self.marks_every_stream.load(Relaxed) {
            self.pools().iter().for_each(|pool| pool.mark_freed_memory());
        } else {
            self.mark_dirty_shards();
        }
        self.awaiters.to_vec().iter().for_each(|awaiter| awaiter.mark_awaited_work());
    }

    /// A shard stays dirty until a capture has seen the work on its freed memory finish.
    fn mark_dirty_shards(&self) {
        let _marking = self.marking.lock();
        let shards = Vec::from_iter(self.dirty_for_captures.drain());
        // This comes first, so that a free during the marking makes its shard dirty again, and so
        // that a shard which was listed twice returns only once.
        shards.iter().for_each(|shard| shard.end_visit_of_capture());
        for shard in shards {
            let mut has_finished = true;
            for timeline in timelines_of_freed_memory(std::slice::from_ref(&shard)) {
                has_finished &= timeline.note_capture();
            }
            if !has_finished {
                shard.state.with(|state| shard.mark_dirty_for(state, &[Visitor::Capture]));
            }
        }
    }

    /// The bytes of the live buffers in all its pools.
    pub(super) fn allocated_bytes(&self) -> u64 {
        let general: u64 = self.pools().iter().map(|it| it.state().allocated()).sum();
        general + self.members().iter().map(|it| it.stats().allocated_bytes as u64).sum::<u64>()
    }

    pub(super) fn add(&self, pool: &Arc<Pool>) {
        self.has_driver_pool.fetch_or(pool.placer.outside().is_some(), Relaxed);
        let marks_every_stream = pool.config.hides_work() || pool.config.on_pressure.is_some();
        self.marks_every_stream.fetch_or(marks_every_stream, Relaxed);
        self.pools.push(Arc::downgrade(pool));
    }

    pub(crate) fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.to_vec()
    }

    pub(crate) fn members(&self) -> Vec<Arc<dyn GroupMember>> {
        self.members.to_vec()
    }
}

impl std::fmt::Debug for PoolGroup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PoolGroup").field(&self.budget).finish()
    }
}
