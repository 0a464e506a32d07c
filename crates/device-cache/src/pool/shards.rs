//! A pool's shards, and ways to reach some of them without a walk through all.

use std::ops::Deref;
use std::sync::Arc;

use gpu_sys::Stream;
use gpu_sys::sync::Scope;
use rustc_hash::FxHashMap;

use crate::events::Events;
use crate::shard::{DirtyList, Shard, ShardKey, SharedShard};

/// It derefs to all of them, oldest first.
#[derive(Default)]
pub(super) struct Shards {
    all: Vec<SharedShard>,
    by_key: FxHashMap<ShardKey, SharedShard>,
    dirty: Arc<DirtyList>,
}

impl Shards {
    pub fn find(&self, stream: &Stream) -> Option<&SharedShard> {
        self.by_key.get(&ShardKey::of(stream))
    }

    /// Makes the shard of a stream that has none.
    pub fn add(&mut self, stream: &Stream, scope: Scope, events: &Events) -> SharedShard {
        let shard = Shard::new(stream, scope, events, self.dirty.clone());
        self.all.push(shard.clone());
        self.by_key.insert(shard.key, shard.clone());
        shard
    }

    pub fn remove(&mut self, index: usize) -> SharedShard {
        let shard = self.all.remove(index);
        self.by_key.remove(&shard.key);
        self.dirty.lock().retain(|&key| key != shard.key);
        shard
    }

    /// Takes shards off the dirty list as it yields them, latest first. None returns to the list until
    /// the caller [ends its search](Shard::end_search), which it must.
    pub fn take_dirty(&self) -> impl Iterator<Item = SharedShard> {
        std::iter::from_fn(|| self.dirty.lock().pop())
            .filter_map(|key| self.by_key.get(&key).cloned())
    }
}

impl Deref for Shards {
    type Target = [SharedShard];

    fn deref(&self) -> &[SharedShard] {
        &self.all
    }
}
