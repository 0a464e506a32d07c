//! One stream's share of a pool. A hit touches nothing else.

mod dirty;

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use crossbeam_utils::CachePadded;
use gpu_sys::lock::{BiasedLock, CurrentThread, rank};
use gpu_sys::sync::{PendingList, Scope, SyncPoint, Timeline};
use gpu_sys::{DevicePtr, Mark, RawStream, Stream, StreamId};
use rustc_hash::FxHashMap;
use vramp_placement::{Block, BlockId, Class, Heaps, Request, size_for};

use crate::events::{Event, Events};
use crate::placement::{Key, Pieces, Placement};
use crate::request::BlockRequest;
use crate::stats::{Gauge, Usage};
use crate::tracking::CallSite;
use dirty::{DirtyFlags, Listing};
pub(crate) use dirty::{DirtyList, DirtyLists, Visitor};

/// Padded, so that threads on different streams share no cache line.
pub(crate) type SharedShard = Arc<CachePadded<Shard>>;

/// What keeps a shard's stream and pool alive. It is a `Lease`, which a shard need not know.
pub(crate) type AnyLease = Arc<dyn Any + Send + Sync>;

/// The part of an instance that the pool may ask for memory.
pub(crate) trait ScratchOwner: Any + Send + Sync {
    /// Frees the scratch that is not on loan, and says whether there was any.
    fn release_scratch(&self) -> bool;
}

/// What can be done with a stream depends on how it is known, and not only on which it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ShardKey {
    pub stream: StreamId,
    is_in_reach: bool,
    may_be_kept: bool,
    is_capturable: bool,
}

pub(crate) struct Shard {
    pub key: ShardKey,
    pub handle: RawStream,
    pub timeline: Arc<Timeline>,
    /// Written only under the lock.
    pub usage: Usage,
    /// The part of the allocated bytes that is in the heap of `Class::Spilled`. Written only under the lock.
    pub spilled: Gauge,
    /// How many buffers it has placed. Written only under the lock.
    placed: AtomicU64,
    /// Whether `pending` may have entries. It lets a miss pass by without taking the lock.
    has_pending: AtomicBool,
    /// Set if the pool records or keeps exact sums. One test in a hit covers both.
    events: Option<Box<Events>>,
    /// Never held across a driver call.
    pub state: BiasedLock<rank::Shard, ShardState>,
    listing: Listing,
}

#[derive(Default)]
pub(crate) struct ShardState {
    /// Their stamps are of this shard's timeline.
    pub heaps: Heaps,
    /// Freed buffers that other streams may still use. Their blocks count as used in the heaps.
    pub pending: PendingList<PendingFree>,
    /// Set when another stream has taken all idle memory for a phase of its own. The next large
    /// request then goes to the pool, even if it would fit in what has been freed here since.
    pub phase_has_ended: bool,
    dirty: DirtyFlags,
    /// Set while the pool sleeps, which then refuses every request.
    pub is_asleep: bool,
    /// From then on a request goes to the pool, which looks for host pages that it can return.
    pub review_due: Option<Instant>,
    /// The last stamp that was given before the latest of those reviews.
    pub reviewed_stamp: u64,
    /// The end of its stream at that review, with the same stamp of the review before.
    pub review_mark: Option<(u64, Mark)>,
    pub buffers: usize,
    /// Instances whose drop has not got here yet, and the latest of them.
    pub instances: usize,
    pub instance: Option<Weak<dyn ScratchOwner>>,
    /// Set while there is a buffer or an instance, which spares buffers a reference count.
    pub lease: Option<AnyLease>,
    pub described: FxHashMap<Key, Described>,
}

pub(crate) struct PendingFree {
    pub class: Class,
    pub blocks: Vec<BlockId>,
}

/// For snapshots: what the heaps do not know of a live buffer that is tracked, or is no plain block.
pub(crate) struct Described {
    pub ptr: DevicePtr,
    pub len: usize,
    pub class: Class,
    /// As in `Pieces`. Both are empty if the driver's pool has the memory.
    pub blocks: Vec<BlockId>,
    pub spilled: Vec<BlockId>,
    pub is_cold: bool,
    pub capacity: u64,
    pub site: Option<Arc<CallSite>>,
}

impl ShardKey {
    pub fn of(stream: &Stream) -> Self {
        let (is_in_reach, may_be_kept) = (stream.is_in_reach(), stream.may_be_kept());
        Self {
            stream: stream.id(),
            is_in_reach,
            may_be_kept,
            is_capturable: stream.check_capturable().is_ok(),
        }
    }
}

impl Shard {
    pub fn new(
        stream: &Stream,
        scope: Scope,
        events: &Events,
        dirty_lists: DirtyLists,
    ) -> SharedShard {
        Arc::new_cyclic(|this| {
            CachePadded::new(Self {
                key: ShardKey::of(stream),
                handle: stream.as_raw(),
                timeline: Timeline::new(stream.device(), scope),
                usage: Usage::default(),
                spilled: Gauge::default(),
                placed: AtomicU64::new(0),
                has_pending: AtomicBool::new(false),
                events: events.usage.is_some().then(|| Box::new(events.clone())),
                state: BiasedLock::default(),
                listing: Listing::new(this.clone(), dirty_lists),
            })
        })
    }

    /// Places and counts a buffer of `len` bytes, not zero, if the shard has room at hand.
    #[inline(always)]
    pub fn try_alloc(&self, thread: CurrentThread<'_>, len: usize) -> Option<Block> {
        self.state.with_as(
            thread,
            #[inline(always)]
            move |state| {
                let size = size_for(len);
                let block = state.heaps_for(size)?.alloc(size)?;
                self.count_placed(state, len, size);
                if let Some(events) = &self.events {
                    self.emit_hit(events, block.start, len);
                }
                Some(block)
            },
        )
    }

    /// Takes back a buffer that only this stream used. The result is that of `count_gone`.
    #[inline(always)]
    pub fn free(&self, thread: CurrentThread<'_>, block: Block, len: usize) -> Option<AnyLease> {
        self.state.with_as(
            thread,
            #[inline(always)]
            move |state| {
                let size = size_for(len);
                state.heaps.free(block, size, || self.timeline.now());
                self.mark_dirty(state);
                self.count_free(state, block.start, len, size)
            },
        )
    }

    /// Takes back any other buffer, whose blocks are reused only after the work `until`.
    #[inline(never)]
    pub fn free_pieces(
        &self,
        pieces: &mut Pieces,
        len: usize,
        until: Vec<SyncPoint>,
    ) -> Option<AnyLease> {
        let parts = [
            (pieces.class, std::mem::take(&mut pieces.blocks), pieces.size - pieces.spilled_bytes),
            (Class::Spilled, std::mem::take(&mut pieces.spilled), pieces.spilled_bytes),
        ];
        self.state.with(|state| {
            if len > 0 {
                state.described.remove(&pieces.key);
            }
            for (class, blocks, bytes) in parts.into_iter().filter(|(_, it, _)| !it.is_empty()) {
                let freed = PendingFree { class, blocks };
                if until.is_empty() {
                    self.free_blocks(state, &freed);
                } else {
                    state.pending.push(freed, bytes, until.clone());
                    self.has_pending.store(true, Relaxed);
                    self.mark_dirty(state);
                }
            }
            self.spilled.sub_locked(pieces.spilled_bytes);
            self.count_free(state, pieces.key, len, pieces.size)
        })
    }

    /// Frees the pending blocks whose work has finished, or is ordered ahead of this stream's.
    pub fn free_passed(&self) {
        self.state.with(|state| {
            for passed in state.pending.take_passed(|other| self.timeline.followed(other)) {
                self.free_blocks(state, &passed.value);
            }
            self.has_pending.store(!state.pending.is_empty(), Relaxed);
        });
    }

    /// Runs `body` with all idle blocks in the heaps, the recent ones too.
    pub fn with_flushed<T>(&self, body: impl FnOnce(&mut ShardState) -> T) -> T {
        self.state.with(|state| {
            state.heaps.flush_recent(self.timeline.now());
            body(state)
        })
    }

    #[inline(always)]
    pub fn placed(&self) -> u64 {
        self.placed.load(Relaxed)
    }

    /// Whether it has no memory, live or idle.
    pub fn is_empty(&self) -> bool {
        self.state
            .with(|state| state.heaps.all().0.iter().all(|heap| heap.spans().next().is_none()))
    }

    pub fn has_pending(&self) -> bool {
        self.has_pending.load(Relaxed)
    }

    /// The latest point of each timeline that its pending blocks wait for.
    pub fn awaited(&self) -> Vec<SyncPoint> {
        self.state.with(|state| state.pending.awaited().to_vec())
    }

    /// Counts any new buffer, and keeps what a snapshot could not tell from the heaps.
    pub fn admit(&self, state: &mut ShardState, placement: &Placement, request: &BlockRequest<'_>) {
        let BlockRequest { len, shape, ref site, .. } = *request;
        let mut describe = |pieces: &Pieces| {
            let Pieces { ptr, key, size, capacity, class, .. } = *pieces;
            if len > 0 {
                let (blocks, spilled) = (pieces.blocks.clone(), pieces.spilled.clone());
                let (site, is_cold) = (site.clone(), request.spill_scope.is_cold());
                let described =
                    Described { ptr, len, class, blocks, spilled, is_cold, capacity, site };
                state.described.insert(key, described);
            }
            self.spilled.add_locked(pieces.spilled_bytes);
            (key, size)
        };
        let (key, size) = match placement {
            Placement::Plain(block) if site.is_none() => (block.start, shape.size),
            Placement::Plain(block) => describe(&Pieces::plain(*block, shape.size)),
            Placement::Other(pieces) => describe(pieces),
        };
        self.count_placed(state, len, size);
        if let Some(events) = &self.events {
            events.emit(Event::allocated(request, key, size));
        }
    }

    /// Counts a buffer that has been resized in place as the free of its `old` length and size, and a new one.
    pub fn readmit(
        &self,
        state: &mut ShardState,
        (key, len, size): (Key, usize, u64),
        (placement, request): (&Placement, &BlockRequest<'_>),
    ) {
        // Or the free might count as that of the lease's last user.
        state.buffers += 1;
        state.described.remove(&key);
        self.count_free(state, key, len, size);
        self.admit(state, placement, request);
        state.buffers -= 1;
    }

    /// Counts a buffer in this shard alone: the pool's sums stay as they are.
    #[inline(always)]
    pub fn count_live(&self, state: &mut ShardState, len: usize, size: u64) {
        state.buffers += 1;
        self.usage.add_locked(len, size);
    }

    /// Undoes `count_live`. Returns the lease if this was its last user, which the caller drops
    /// outside the lock.
    #[inline(always)]
    pub fn count_gone(&self, state: &mut ShardState, len: usize, size: u64) -> Option<AnyLease> {
        state.buffers -= 1;
        self.usage.sub_locked(len, size);
        state.take_unused_lease()
    }

    fn free_blocks(&self, state: &mut ShardState, freed: &PendingFree) {
        freed.blocks.iter().for_each(|&id| state.heaps[freed.class].free(id, self.timeline.now()));
        self.mark_dirty(state);
    }

    #[inline(always)]
    fn count_placed(&self, state: &mut ShardState, len: usize, size: u64) {
        self.placed.store(self.placed() + 1, Relaxed);
        self.count_live(state, len, size);
    }

    #[inline(always)]
    fn count_free(
        &self,
        state: &mut ShardState,
        key: Key,
        len: usize,
        size: u64,
    ) -> Option<AnyLease> {
        if let Some(events) = &self.events {
            emit_free(events, key, len, size);
        }
        self.count_gone(state, len, size)
    }

    #[inline(never)]
    fn emit_hit(&self, events: &Events, key: Key, len: usize) {
        let (size, stream) = (size_for(len), self.key.stream);
        events.emit(Event::Allocated { key, len, traced_len: len, size, stream, site: None });
    }
}

#[inline(never)]
fn emit_free(events: &Events, key: Key, len: usize, size: u64) {
    events.emit(Event::Freed { key, len, size });
}

#[cold]
fn has_passed(moment: Instant) -> bool {
    Instant::now() >= moment
}

impl ShardState {
    /// The heaps, if a block of `size` may be placed in them without asking the pool.
    #[inline(always)]
    fn heaps_for(&mut self, size: u64) -> Option<&mut Heaps> {
        let is_open = Class::of(size) == Class::Small || !self.phase_has_ended;
        let is_review_due = self.review_due.is_some_and(has_passed);
        (is_open && !self.is_asleep && !is_review_due).then_some(&mut self.heaps)
    }

    /// Places a request of any alignment without asking the pool.
    pub fn place_at_hand(&mut self, request: Request) -> Option<Block> {
        self.heaps_for(request.size)?.alloc_aligned(request)
    }

    #[inline(always)]
    pub fn take_unused_lease(&mut self) -> Option<AnyLease> {
        if self.instances | self.buffers == 0 { self.lease.take() } else { None }
    }
}
