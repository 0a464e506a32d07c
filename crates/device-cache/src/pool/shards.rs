//! A pool's shards, and ways to reach some of them without a walk through all.

use std::ops::Deref;
use std::sync::Arc;

use gpu_sys::Stream;
use gpu_sys::sync::Scope;
use rustc_hash::FxHashMap;

use crate::events::Events;
use crate::shard::{DirtyList, DirtyLists, Shard, ShardKey, ShardState, SharedShard, Visitor};

/// It derefs to all of them, oldest first.
pub(super) struct Shards {
    all: Vec<SharedShard>,
    by_key: FxHashMap<ShardKey, SharedShard>,
    dirty: DirtyLists,
}

impl Shards {
    /// A capture visits all pools of a group, which therefore share its list.
    pub fn new(dirty_for_captures: Arc<DirtyList>) -> Self {
        let mut dirty = DirtyLists::default();
        dirty[Visitor::Capture as usize] = dirty_for_captures;
        Self { all: Vec::new(), by_key: FxHashMap::default(), dirty }
    }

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
        shard
    }

    /// Those that have idle or pending memory. The others become clean for shortages.
    pub fn with_freed_memory(&self) -> Vec<SharedShard> {
        let mut shards = Vec::from_iter(self.dirty_for(Visitor::Shortage).drain());
        shards.reverse();
        shards.retain(|shard| shard.end_visit(Visitor::Shortage, ShardState::has_freed_memory));
        shards
    }

    pub fn dirty_for(&self, visitor: Visitor) -> &DirtyList {
        &self.dirty[visitor as usize]
    }
}

impl Deref for Shards {
    type Target = [SharedShard];

    fn deref(&self) -> &[SharedShard] {
        &self.all
    }
}
