//! One cache's memory: lending blocks, and taking them back.

#[cfg(feature = "cuda")]
mod adopted;
mod growth;
mod pending;
mod shelf;
mod shortage;
mod store;
mod trim;

use std::sync::{Arc, Weak};

use gpu_sys::lock::{Mutex, MutexGuard, rank};
use gpu_sys::sync::{PendingList, StreamTimelines};
use gpu_sys::{Origin, PinnedMemory};

use crate::order::Usage;
use crate::source::Source;
use crate::{Config, Stats};
use shelf::{SLOTS, Shelf, Slot};
pub(crate) use shortage::MayBlock;
use store::Store;
pub(crate) use store::{Block, Class};
pub(crate) use trim::Closing;

pub(crate) struct Pool {
    shelf: Shelf,
    pub origin: Origin,
    pub config: Config,
    pub source: Source,
    #[cfg(feature = "cuda")]
    pub adopted: adopted::Adopted,
    pub timelines: Arc<StreamTimelines>,
    state: Mutex<rank::PinnedPool, State>,
    missing: Mutex<rank::PinnedMiss, ()>,
    next_in_line: Mutex<rank::PinnedMissQueue, ()>,
    this: Weak<Pool>,
}

/// Shows that no other thread is polling this pool or pinning for it.
type MissGuard<'a> = MutexGuard<'a, rank::PinnedMiss, ()>;

/// Memory that a buffer can hold.
pub(crate) enum Piece {
    Block(Block),
    Registered(Box<PinnedMemory>),
}

impl Piece {
    fn size(&self) -> usize {
        match self {
            Self::Block(block) => block.size,
            Self::Registered(memory) => memory.size(),
        }
    }
}

struct State {
    store: Store,
    /// The block of each slot of the shelf, idle or lent.
    shelved: Box<[Option<Block>; SLOTS]>,
    /// For each set of the shelf, the last sizes of large blocks that were freed for it.
    freed_sizes: Box<[usize; SLOTS]>,
    /// Dropped buffers that queued work may still use.
    pending: PendingList<Piece>,
    /// Dropped buffers that a graph keeps. Each launch adds work, so what they wait for is not known yet.
    in_graphs: Vec<(Piece, Arc<Usage>)>,
    /// Callers' memory that only waits to be unregistered.
    retired: Vec<PinnedMemory>,
    /// The threads that are unpinning idle memory, which is meanwhile in none of the above.
    unpinning: usize,
    /// The shelf's traffic is missing from these, and so are the cached bytes and the frees.
    counts: Stats,
    live_buffers: u64,
}

impl State {
    fn lend(&mut self, size: usize) {
        self.counts.allocations += 1;
        self.counts.live_bytes += size;
        self.live_buffers += 1;
    }

    fn end_loan(&mut self, size: usize) {
        self.counts.live_bytes -= size;
        self.live_buffers -= 1;
    }

    fn put(&mut self, piece: Piece) {
        match piece {
            Piece::Block(block) => self.store.put(block),
            Piece::Registered(memory) => self.retired.push(*memory),
        }
    }

    /// Returns a slot's block to the heap if it is idle, and says whether the slot is now empty.
    fn evict(&mut self, shelf: &Shelf, index: usize) -> bool {
        if let Some(block) = self.shelved[index].take_if(|_| shelf.slot(index).evict()) {
            self.store.put(block);
        }
        self.shelved[index].is_none()
    }

    /// Notes a large block's size, and says whether it recurs: was freed twice lately, since once may be chance.
    fn note_freed_size(&mut self, size: usize) -> bool {
        let sizes = &mut self.freed_sizes[Shelf::set_of(size)];
        let is_known = sizes.iter().filter(|&&it| it == size).count() == 2;
        if !is_known {
            sizes.rotate_right(1);
            sizes[0] = size;
        }
        is_known
    }

    fn shelve(&mut self, shelf: &Shelf, block: Block) {
        let mut set = Shelf::set_of(block.size);
        // A small block that had to be cut from a large segment is not worth keeping there.
        if Class::of(block.size) != block.class {
            return self.store.put(block);
        }
        // Where sizes do not recur, a large block that stays whole only keeps holes from merging.
        if block.class == Class::Large && !self.note_freed_size(block.size) {
            for index in set {
                if self.shelved[index].is_some_and(|it| it.class == Class::Large) {
                    self.evict(shelf, index);
                }
            }
            return self.store.put(block);
        }
        let vacant = set.clone().find(|&index| self.shelved[index].is_none()).or_else(|| {
            set.find(|&index| {
                self.shelved[index].is_some_and(|it| it.size != block.size)
                    && self.evict(shelf, index)
            })
        });
        let Some(index) = vacant else { return self.store.put(block) };
        self.shelved[index] = Some(block);
        shelf.slot(index).fill(block.address, block.size);
    }
}

impl Pool {
    pub fn new(source: Source, config: Config) -> Arc<Self> {
        let state = State {
            store: Store::default(),
            shelved: Box::new([None; SLOTS]),
            freed_sizes: Box::new([0; SLOTS]),
            pending: PendingList::default(),
            in_graphs: Vec::new(),
            retired: Vec::new(),
            unpinning: 0,
            counts: Stats::default(),
            live_buffers: 0,
        };
        Arc::new_cyclic(|this| Self {
            shelf: Shelf::new(),
            origin: source.device.origin(),
            config,
            source,
            #[cfg(feature = "cuda")]
            adopted: Default::default(),
            timelines: Arc::default(),
            state: Mutex::new(state),
            missing: Mutex::default(),
            next_in_line: Mutex::default(),
            this: this.clone(),
        })
    }

    /// A count that keeps the pool alive past the end of a loan.
    pub fn keep(&self) -> Arc<Self> {
        self.this.upgrade().expect("a pool lives until all its memory is back")
    }

    /// The slot and the address of a shelved block for `len` bytes.
    #[inline(always)]
    pub fn hit(&self, len: usize) -> Option<(usize, usize)> {
        self.shelf.take(Class::of(len).round(len))
    }

    #[inline(always)]
    pub fn slot(&self, index: usize) -> &Slot {
        self.shelf.slot(index)
    }

    /// Turns the loan from a slot into one from the heap.
    pub fn unshelve(&self, index: usize) -> Block {
        let mut state = self.state();
        let block = state.shelved[index].take().expect("a lent slot has a block");
        self.shelf.slot(index).vacate();
        state.counts.live_bytes += block.size;
        state.live_buffers += 1;
        block
    }

    pub fn holds(&self, address: usize) -> bool {
        self.state().store.holds(address)
    }

    pub fn stats(&self) -> Stats {
        let state = self.state();
        let (mut stats, mut live_buffers) = (state.counts, state.live_buffers);
        for (index, block) in state.shelved.iter().enumerate() {
            let slot = self.shelf.slot(index);
            if let Some(block) = block.filter(|_| slot.is_lent()) {
                stats.live_bytes += block.size;
                live_buffers += 1;
            }
            stats.allocations += slot.hits();
        }
        stats.frees = stats.allocations.saturating_sub(live_buffers);
        stats.cached_bytes = stats.pinned_bytes - stats.live_bytes - stats.pending_bytes;
        stats
    }

    /// One mutex alone would let a thread that keeps missing starve all others.
    fn lock_for_miss(&self) -> MissGuard<'_> {
        let _place = self.next_in_line.lock();
        self.missing.lock()
    }

    fn state(&self) -> MutexGuard<'_, rank::PinnedPool, State> {
        self.state.lock()
    }
}
