//! The graph pools whose next launch must follow work that may be unfinished.
//!
//! No event can be recorded behind that work once its stream is captured, so each capture begins by recording
//! them. This list spares it a walk through all the other graph pools.

use std::collections::BTreeMap;
use std::sync::Weak;

use gpu_sys::lock::{Mutex, rank};

use crate::stats::PoolId;

/// What orders the launches of one graph pool.
pub trait Awaiter: Send + Sync {
    /// Records events behind the work that the next launch must follow.
    fn mark_awaited_work(&self);
}

/// Each graph pool of a group adds and removes itself.
#[derive(Debug, Default)]
pub struct Awaiters(Mutex<rank::Leaf, BTreeMap<PoolId, Weak<dyn Awaiter>>>);

impl Awaiters {
    /// Does nothing if the pool is listed already.
    pub fn add(&self, pool: PoolId, awaiter: Weak<dyn Awaiter>) {
        self.0.lock().insert(pool, awaiter);
    }

    /// For a pool that awaits nothing any more.
    pub fn remove(&self, pool: PoolId) {
        self.0.lock().remove(&pool);
    }

    pub(super) fn mark_awaited_work(&self) {
        let awaiters = Vec::from_iter(self.0.lock().values().filter_map(Weak::upgrade));
        awaiters.iter().for_each(|awaiter| awaiter.mark_awaited_work());
    }
}
