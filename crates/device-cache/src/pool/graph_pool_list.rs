//! Lists of graph pools, which spare a call the walk through those that do not concern it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use gpu_sys::lock::{Mutex, rank};

use crate::stats::PoolId;

/// Graph pools, or a part of each, oldest first. It keeps none alive, and each removes itself.
#[derive(Debug)]
pub struct GraphPoolList<T: ?Sized>(Mutex<rank::Leaf, BTreeMap<PoolId, Weak<T>>>);

impl<T: ?Sized> GraphPoolList<T> {
    /// Does nothing if the pool is listed already.
    pub fn add(&self, pool: PoolId, entry: Weak<T>) {
        self.0.lock().insert(pool, entry);
    }

    /// Does nothing if the pool is not listed.
    pub fn remove(&self, pool: PoolId) {
        self.0.lock().remove(&pool);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(crate) fn to_vec(&self) -> Vec<Arc<T>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl<T: ?Sized> Default for GraphPoolList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
