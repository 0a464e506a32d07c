//! Getting freed memory back: from recorded streams, released pools and destroyed streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use device_cache::graphs::internal::DeferredFree;
use gpu_sys::sync::{Pending, Scope, Timeline};

use super::pools::Pools;
use super::subpool::Subpool;
use super::{Framework, PoolName, Result};
use crate::internals::INTERNALS;
use crate::pool::GraphPool;

/// A freed block that recorded streams may still use.
pub type Deferred = Pending<Box<dyn DeferredFree>>;

impl Framework {
    /// Holds a freed block of `bytes` until the work that `users` have been given so far has finished.
    pub fn defer_free(&self, block: Box<dyn DeferredFree>, bytes: u64, users: &[Arc<Timeline>]) {
        self.review_announcements();
        let (ptr, is_in_pool) = (block.ptr(), block.graph_pool().is_some());
        let serial = INTERNALS.pool(&self.cache).group.defer_free(block, bytes, users);
        if is_in_pool {
            self.captured_frees.note_free(ptr, serial, users);
        }
        INTERNALS.pool(&self.cache).group.poll_deferred_frees();
    }

    /// Sets whether a capture's allocations read its graph's edges, to reuse deferred frees sooner.
    ///
    /// # Safety
    /// While they do, the streams of one capture must get their work from one thread at a time.
    pub unsafe fn set_reads_graph_edges(&self, reads: bool) {
        self.captured_frees.reads_edges.store(reads, Relaxed);
    }

    /// Makes those frees whose work has finished. Never waits.
    pub fn poll_deferred_frees(&self) {
        self.review_announcements();
        INTERNALS.pool(&self.cache).group.poll_deferred_frees();
    }

    /// Waits for the `chosen` ones as long as a trim would.
    pub fn wait_for_deferred_frees(&self, chosen: impl Fn(&Deferred) -> bool) -> Result<()> {
        self.review_announcements();
        let pool = INTERNALS.pool(&self.cache);
        Ok(pool.group.deferred_frees.wait_for(chosen, pool.deadline())?)
    }

    /// Notices the announced captures that have failed. Call it before each miss of the cache.
    pub fn review_announcements(&self) {
        self.announcements.review(self.device());
    }

    /// Returns all idle memory to the driver, that of released pools too. During an announced capture
    /// it does nothing and says so, since that graph may name any block freed since it began.
    pub fn trim(&self) -> Result<bool> {
        self.review_announcements();
        if self.device().has_open_capture() {
            return Ok(false);
        }
        self.wait_for_deferred_frees(|_| true)?;
        self.caches().iter().try_for_each(|cache| cache.trim().map(drop))?;
        self.homes.forget_twins(|twin| !twin.holds_memory());
        self.forget_empty_pools();
        Ok(true)
    }

    /// Returns the idle memory of the `chosen` released pools. It waits for the device if there is any.
    pub fn collect_pools(&self, chosen: impl Fn(PoolName) -> bool) -> Result<()> {
        self.collect(|pools| {
            let released = pools.released.iter().filter(|it| chosen(it.pool));
            released.map(|it| it.memory.clone()).collect()
        })
    }

    /// Follows the discovery that a stream has been destroyed.
    ///
    /// Only a wait for the whole device shows that such a stream's work is over, so its memory lies
    /// idle. Once that is more than the device has left, other libraries may run short, and the
    /// wait is made.
    pub fn collect_if_crowded(&self) -> Result<()> {
        let pool = INTERNALS.pool(&self.cache);
        let in_pools: u64 = self.pools.lock().releasable().map(Subpool::idle_bytes).sum();
        let deferred = pool.group.deferred_frees.inspect(|list| list.bytes());
        self.homes.forget_twins(|_| false);
        let in_caches: u64 =
            self.caches().iter().map(|it| INTERNALS.pool(it).abandoned_bytes()).sum();
        if in_pools + in_caches + deferred > pool.room()? {
            let is_unnamed = |it: &Deferred| {
                it.until.iter().any(|it| it.timeline.scope() == Scope::UnnamedStream)
            };
            self.wait_for_deferred_frees(is_unnamed)?;
            self.caches()
                .iter()
                .try_for_each(|it| INTERNALS.pool(it).trim_abandoned(pool.deadline()))?;
            self.collect(|pools| pools.releasable().map(|it| it.memory.clone()).collect())?;
        }
        Ok(())
    }

    /// Records an event behind the work on the subpools that are set aside, so that a shortage can
    /// release them during the capture that is about to begin. After a failure they stay busy.
    pub(super) fn mark_set_aside_memory(&self) {
        if self.pools.lock().releasable().next().is_some() {
            self.all_streams.note_capture();
        }
    }

    fn collect(&self, choose: impl FnOnce(&Pools) -> Vec<GraphPool>) -> Result<()> {
        self.review_announcements();
        // The graphs of unannounced captures release their pools from the device's deferred queue.
        self.device().poll_deferred();
        let chosen = choose(&self.pools.lock());
        let ids: Vec<_> = chosen.iter().map(|it| Some(it.stats().id)).collect();
        self.wait_for_deferred_frees(|it| ids.contains(&it.value.graph_pool()))?;
        chosen.iter().try_for_each(|it| it.trim().map(drop))?;
        self.forget_empty_pools();
        Ok(())
    }
}
