//! One stream's share of a pool. A hit touches nothing else.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use gpu_sys::{Stream, StreamId};
use rustc_hash::FxHashMap;
use vramp_placement::{Block, BlockId, Heap, Search};

use crate::holding::{Holding, Key};
use crate::instance::{Handle, Lease};
use crate::lock::BiasedLock;
use crate::observer::Observer;
use crate::recent::Recent;
use crate::request::{ByClass, Class, Request, size_for};
use crate::snapshot::Described;
use crate::stats::Usage;
use crate::timeline::{Moment, Timeline};
use crate::tracking::CallSite;

/// Aligned, so that threads on different streams share no cache line.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Shard {
    /// Its stream, and whether that was in reach.
    pub key: (StreamId, [bool; 2]),
    pub timeline: Arc<Timeline>,
    /// Written only under the lock.
    pub usage: Usage,
    /// How many buffers it has placed. Written only under the lock.
    placed: AtomicU64,
    /// Whether `lingering` may have entries. It lets a miss pass by without taking the lock.
    has_lingering: AtomicBool,
    /// Set if the pool keeps exact peaks or records. One test in a hit covers both.
    observer: Option<Box<Observer>>,
    /// Never held across a driver call, or together with another shard's.
    pub state: BiasedLock<ShardState>,
}

#[derive(Debug)]
pub(crate) struct ShardState {
    /// Their stamps are of this shard's timeline.
    pub heaps: ByClass<Heap>,
    pub recent: Recent,
    pub lingering: Vec<Lingering>,
    /// Set when another stream's turn began. The next large request then goes to the pool, even if
    /// it would fit in what has been freed here since.
    pub out_of_turn: bool,
    pub buffers: usize,
    /// Instances whose drop has not got here yet, and the latest of them.
    pub handles: usize,
    pub handle: Weak<Handle>,
    /// Set while there is a buffer or a handle, which spares buffers a reference count.
    pub lease: Option<Arc<Lease>>,
    pub described: FxHashMap<Key, Described>,
}

/// A freed buffer that other streams may still use. Its blocks count as used in their heap.
#[derive(Debug)]
pub(crate) struct Lingering {
    pub class: Class,
    pub size: u64,
    pub blocks: Vec<BlockId>,
    pub until: Vec<Moment>,
}

impl Shard {
    pub fn new(stream: &Stream, hidden_waits: bool, observer: Option<Observer>) -> Self {
        let state = ShardState {
            heaps: ByClass::default(),
            recent: Recent::new(),
            lingering: Vec::new(),
            out_of_turn: false,
            buffers: 0,
            handles: 0,
            handle: Weak::new(),
            lease: None,
            described: FxHashMap::default(),
        };
        Self {
            key: Self::key_of(stream),
            timeline: Arc::new(Timeline::new(stream.device(), hidden_waits)),
            usage: Usage::default(),
            placed: AtomicU64::new(0),
            has_lingering: AtomicBool::new(false),
            observer: observer.map(Box::new),
            state: BiasedLock::new(state),
        }
    }

    /// What can be done with a stream depends on how it is known, not only on which it is.
    pub fn key_of(stream: &Stream) -> (StreamId, [bool; 2]) {
        (stream.id(), [stream.is_in_reach(), stream.may_be_kept()])
    }

    /// Places and counts a buffer of `len` bytes, not zero, if the shard has room at hand.
    #[inline(always)]
    pub fn try_alloc(&self, len: usize) -> Option<Block> {
        self.state.with(
            #[inline(always)]
            move |state| {
                let size = size_for(len);
                let class = Class::of(size);
                let kept = if class == Class::Small { state.recent.take(size) } else { None };
                let block = match kept {
                    Some(block) => block,
                    None => state.heap_at_hand(class)?.alloc(size)?,
                };
                self.count_alloc(state, block.start, len, size, None);
                Some(block)
            },
        )
    }

    /// Takes back a buffer that only this stream used. The result is that of `count_free`.
    #[inline(always)]
    pub fn free(&self, block: Block, len: usize) -> Option<Arc<Lease>> {
        self.state.with(
            #[inline(always)]
            move |state| {
                let size = size_for(len);
                match Class::of(size) {
                    Class::Small if state.recent.keep(block, size) => {}
                    Class::Small => self.flush_and_free(state, block.id),
                    class => state.heaps[class].free(block.id, self.timeline.now()),
                }
                self.count_free(state, block.start, len, size)
            },
        )
    }

    #[cold]
    fn flush_and_free(&self, state: &mut ShardState, block: BlockId) {
        self.flush_recent(state);
        state.heaps[Class::Small].free(block, self.timeline.now());
    }

    #[inline(always)]
    pub fn placed(&self) -> u64 {
        self.placed.load(Ordering::Relaxed)
    }

    /// Whether it has no memory, live or idle.
    pub fn is_empty(&self) -> bool {
        self.state.with(|state| state.heaps.0.iter().all(|heap| heap.spans().next().is_none()))
    }

    pub fn has_lingering(&self) -> bool {
        self.has_lingering.load(Ordering::Relaxed)
    }

    /// Takes back any other buffer. The result is that of `count_free`.
    #[inline(never)]
    pub fn free_general(&self, freed: Lingering, key: Key, len: usize) -> Option<Arc<Lease>> {
        let size = freed.size;
        self.state.with(|state| {
            if len > 0 {
                state.described.remove(&key);
            }
            if freed.until.is_empty() {
                state.free_all(freed.class, &freed.blocks, self.timeline.now());
            } else {
                state.lingering.push(freed);
                self.has_lingering.store(true, Ordering::Relaxed);
            }
            self.count_free(state, key, len, size)
        })
    }

    /// Frees the lingering blocks whose every moment `has_passed`.
    pub fn free_lingering(&self, has_passed: impl Fn(&Moment) -> bool) {
        self.state.with(|state| {
            let mut lingering = std::mem::take(&mut state.lingering);
            for passed in lingering.extract_if(.., |it| it.until.iter().all(&has_passed)) {
                state.free_all(passed.class, &passed.blocks, self.timeline.now());
            }
            self.has_lingering.store(!lingering.is_empty(), Ordering::Relaxed);
            state.lingering = lingering;
        });
    }

    pub fn flush_recent(&self, state: &mut ShardState) {
        state.recent.flush(&mut state.heaps[Class::Small], self.timeline.now());
    }

    /// Counts any new buffer, and keeps what a snapshot could not tell from the heaps.
    pub fn admit(
        &self,
        state: &mut ShardState,
        holding: &Holding,
        len: usize,
        site: Option<&Arc<CallSite>>,
    ) {
        if let Some(described) = Described::if_needed(holding, len, site) {
            state.described.insert(holding.key(), described);
        }
        self.count_alloc(state, holding.key(), len, holding.size(len), site);
    }

    #[inline(always)]
    fn count_alloc(
        &self,
        state: &mut ShardState,
        key: Key,
        len: usize,
        size: u64,
        site: Option<&Arc<CallSite>>,
    ) {
        self.placed.store(self.placed() + 1, Ordering::Relaxed);
        self.count_live(state, len, size);
        if let Some(observer) = &self.observer {
            observer.allocated(key, len, size, site);
        }
    }

    /// The result is that of `count_gone`.
    #[inline(always)]
    fn count_free(
        &self,
        state: &mut ShardState,
        key: Key,
        len: usize,
        size: u64,
    ) -> Option<Arc<Lease>> {
        if let Some(observer) = &self.observer {
            observer.freed(key, len, size);
        }
        self.count_gone(state, len, size)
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
    pub fn count_gone(&self, state: &mut ShardState, len: usize, size: u64) -> Option<Arc<Lease>> {
        state.buffers -= 1;
        self.usage.sub_locked(len, size);
        state.take_unused_lease()
    }
}

impl ShardState {
    /// The heap in which a request may be placed without asking the pool.
    #[inline(always)]
    fn heap_at_hand(&mut self, class: Class) -> Option<&mut Heap> {
        (class == Class::Small || !self.out_of_turn).then(|| &mut self.heaps[class])
    }

    #[inline(always)]
    pub fn take_unused_lease(&mut self) -> Option<Arc<Lease>> {
        if self.handles | self.buffers == 0 { self.lease.take() } else { None }
    }

    /// Places a request of any alignment without asking the pool.
    pub fn place_at_hand(&mut self, request: Request) -> Option<Block> {
        let is_plain_small = request.class() == Class::Small && request.span() == request.size;
        let kept = is_plain_small.then(|| self.recent.take(request.size)).flatten();
        kept.or_else(|| request.place(self.heap_at_hand(request.class())?, Search::Quick))
    }

    pub fn free_all(&mut self, class: Class, blocks: &[BlockId], stamp: u64) {
        blocks.iter().for_each(|&id| self.heaps[class].free(id, stamp));
    }

    pub fn lingering_bytes(&self) -> u64 {
        self.lingering.iter().map(|lingering| lingering.size).sum()
    }
}
