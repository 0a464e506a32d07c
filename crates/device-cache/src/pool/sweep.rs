//! Keeping the cost of a miss flat in the number of streams.
//!
//! A *sweep* is a miss that looks at every shard: for closed ones, finished frees, idle memory and the
//! sums of their counts. With up to 64 shards every miss is a sweep, with 640 every tenth, and so on.
//! The other misses look at the 64 shards that missed last. Before one of them grows the pool for a large
//! block, it also searches the [dirty](crate::shard::DirtyList) shards. One that is short of memory
//! looks at all that have freed memory.

use std::sync::Arc;

use crate::shard::SharedShard;

pub(super) const SHARDS_PER_MISS: usize = 64;

#[derive(Default)]
pub(super) struct Sweeps {
    /// Zero during a sweep.
    misses_since: usize,
    /// The shards that missed last, latest first. Memory that has just become idle is likely there.
    recent: Vec<SharedShard>,
    /// What the present miss looks at instead of those, once it has turned to dirty shards.
    other_view: Option<Vec<SharedShard>>,
    /// The sums of the shards' counts, when they were last taken.
    pub allocated: u64,
    pub placed: u64,
    /// The most bytes that the pool has held when those were summed, since the last trim.
    pub most_reserved: u64,
}

impl Sweeps {
    /// Begins a miss in a pool of so many shards, and says whether it is a sweep.
    pub fn begin(&mut self, shards: usize) -> bool {
        let is_due = (self.misses_since + 1) * SHARDS_PER_MISS >= shards;
        self.misses_since = if is_due { 0 } else { self.misses_since + 1 };
        is_due
    }

    /// The shards that the present miss looks at, if it is no sweep.
    pub fn view(&self) -> &[SharedShard] {
        self.other_view.as_ref().unwrap_or(&self.recent)
    }

    /// This and the next change the view until [`end_search`](Self::end_search).
    pub fn look_only_at(&mut self, shards: Vec<SharedShard>) {
        self.other_view = Some(shards);
    }

    pub fn look_at_recent_and(&mut self, mut others: Vec<SharedShard>) {
        others.retain(|other| !self.recent.iter().any(|it| Arc::ptr_eq(it, other)));
        self.other_view = Some([&self.recent[..], &others].concat());
    }

    pub fn end_search(&mut self) {
        self.other_view = None;
    }

    pub fn is_sweeping(&self) -> bool {
        self.misses_since == 0
    }

    pub fn note_miss_of(&mut self, shard: &SharedShard) {
        self.forget(shard);
        self.recent.truncate(SHARDS_PER_MISS - 1);
        self.recent.insert(0, shard.clone());
    }

    pub fn forget(&mut self, shard: &SharedShard) {
        self.recent.retain(|it| !Arc::ptr_eq(it, shard));
    }
}
