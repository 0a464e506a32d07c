//! Which shards have got idle or pending memory since a miss, a shortage, a trim or a capture last visited them.
//!
//! Such a shard is *dirty* for that visitor, whose search can pass by all others.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use gpu_sys::sync::SyncPoint;
use vramp_placement::{Heap, Pick};

use super::{Shard, ShardState};
use crate::weak_list::WeakList;

/// The shards that are dirty for one visitor. A visitor that takes one off the list must
/// [end its visit](Shard::end_visit). Until then the shard does not return to the list.
pub(crate) type DirtyList = WeakList<CachePadded<Shard>>;

/// The list of each [`Visitor`], in their order.
pub(crate) type DirtyLists = [Arc<DirtyList>; Visitor::ALL.len()];

/// Each has a list of the shards that are dirty for it.
#[derive(Clone, Copy)]
pub(crate) enum Visitor {
    Miss,
    Shortage,
    Trim,
    Capture,
}

/// The visitors for which a shard is dirty. It is on their lists, or they have taken it off and are visiting it.
#[derive(Default)]
pub(super) struct DirtyFlags(u8);

/// What a shard needs to put itself on the lists.
pub(super) struct Listing {
    shard: Weak<CachePadded<Shard>>,
    lists: DirtyLists,
    /// Whether [`Shard::now`] has put it on the captures' list since their last visit.
    has_given_point: AtomicBool,
}

impl Visitor {
    pub const ALL: [Self; 4] = [Self::Miss, Self::Shortage, Self::Trim, Self::Capture];
}

impl DirtyFlags {
    #[inline(always)]
    fn has_all(&self) -> bool {
        self.0 == (1 << Visitor::ALL.len()) - 1
    }

    fn has(&self, visitor: Visitor) -> bool {
        self.0 & 1 << visitor as u8 != 0
    }

    fn set(&mut self, visitor: Visitor) {
        self.0 |= 1 << visitor as u8;
    }

    fn clear(&mut self, visitor: Visitor) {
        self.0 &= !(1 << visitor as u8);
    }
}

impl Listing {
    pub fn new(shard: Weak<CachePadded<Shard>>, lists: DirtyLists) -> Self {
        Self { shard, lists, has_given_point: AtomicBool::new(false) }
    }

    fn join(&self, visitor: Visitor) {
        self.lists[visitor as usize].push(self.shard.clone());
    }
}

impl Shard {
    /// The present end of its stream's work, for a caller that may keep it. The next capture then records
    /// an event behind that. It takes no lock of the shard, which may be another thread's.
    pub fn now(&self) -> SyncPoint {
        let point = SyncPoint::now(&self.timeline);
        let has_given = &self.listing.has_given_point;
        if !has_given.load(SeqCst) && !has_given.swap(true, SeqCst) {
            self.listing.join(Visitor::Capture);
        }
        point
    }

    /// For a shard that a capture has taken off its list, and is about to mark.
    pub fn end_visit_of_capture(&self) {
        self.listing.has_given_point.store(false, SeqCst);
        self.end_visit(Visitor::Capture, |_| false);
    }

    /// Makes it dirty for every visitor.
    #[inline(always)]
    pub fn mark_dirty(&self, state: &mut ShardState) {
        if !state.dirty.has_all() {
            self.mark_dirty_for(state, &Visitor::ALL);
        }
    }

    /// For a shard that was taken off the visitor's list. It goes back there if it `is_still_dirty`,
    /// and the result says so.
    pub fn end_visit(
        &self,
        visitor: Visitor,
        is_still_dirty: impl FnOnce(&ShardState) -> bool,
    ) -> bool {
        self.with_flushed(|state| {
            state.dirty.clear(visitor);
            if is_still_dirty(state) {
                self.mark_dirty_for(state, &[visitor]);
            }
            state.dirty.has(visitor)
        })
    }

    #[cold]
    pub fn mark_dirty_for(&self, state: &mut ShardState, visitors: &[Visitor]) {
        for &visitor in visitors {
            if !state.dirty.has(visitor) {
                state.dirty.set(visitor);
                self.listing.join(visitor);
            }
        }
    }
}

impl ShardState {
    pub fn is_dirty(&self, visitor: Visitor) -> bool {
        self.dirty.has(visitor)
    }

    /// Whether any of its memory is idle or pending.
    pub fn has_freed_memory(&self) -> bool {
        self.has_freed(|heap| heap.free_len() > 0)
    }

    /// Whether it has memory that a trim might release, now or once the work on it has finished.
    pub fn may_have_idle_page(&self) -> bool {
        self.has_freed(|heap| Pick::Movable.newest(heap).is_some())
    }

    fn has_freed(&self, in_heap: fn(&Heap) -> bool) -> bool {
        !self.pending.is_empty()
            || self.heaps.recent_bytes() > 0
            || self.heaps.all().0.iter().any(in_heap)
    }
}
