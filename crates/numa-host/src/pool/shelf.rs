//! Freed blocks that stay whole for the next request of their size.
//!
//! Taking one costs a single atomic exchange, and returning it a plain store. An uncontended mutex
//! around the heap would cost four. Only a holder of the pool's lock fills or empties a slot.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

const SET_BITS: u32 = 5;
const WAYS: usize = 8;
pub(super) const SLOTS: usize = WAYS << SET_BITS;

/// A slot's state is one of these, or the size of its idle block.
const EMPTY: usize = 0;
const LENT: usize = 1;

#[derive(Default)]
pub(crate) struct Slot {
    state: AtomicUsize,
    address: AtomicUsize,
    /// Only the borrower writes it.
    hits: AtomicU64,
}

pub(super) struct Shelf([CachePadded<Slot>; SLOTS]);

impl Slot {
    /// Makes its block idle. The pool may be freed as soon as this has stored.
    #[inline(always)]
    pub fn put_back(&self, size: usize) {
        self.state.store(size, Release);
    }

    pub fn is_lent(&self) -> bool {
        self.state.load(Acquire) == LENT
    }

    pub fn hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    pub fn fill(&self, address: usize, size: usize) {
        self.address.store(address, Relaxed);
        self.put_back(size);
    }

    /// Empties it if its block is idle, and says whether it was.
    pub fn evict(&self) -> bool {
        let state = self.state.load(Relaxed);
        state > LENT && self.state.compare_exchange(state, EMPTY, Acquire, Relaxed).is_ok()
    }

    /// The borrower keeps the block.
    pub fn vacate(&self) {
        self.state.store(EMPTY, Relaxed);
    }
}

impl Shelf {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| CachePadded::default()))
    }

    #[inline(always)]
    pub fn slot(&self, index: usize) -> &Slot {
        &self.0[index % SLOTS]
    }

    /// The slots that may hold a block of this size.
    #[inline(always)]
    pub fn set_of(size: usize) -> std::ops::Range<usize> {
        let set = (size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SET_BITS);
        set as usize * WAYS..(set as usize + 1) * WAYS
    }

    /// Borrows an idle block of exactly this size, and gives its slot and its address.
    #[inline(always)]
    pub fn take(&self, size: usize) -> Option<(usize, usize)> {
        for index in Self::set_of(size) {
            let slot = self.slot(index);
            if slot.state.load(Relaxed) == size
                && slot.state.compare_exchange(size, LENT, Acquire, Relaxed).is_ok()
            {
                slot.hits.store(slot.hits() + 1, Relaxed);
                return Some((index, slot.address.load(Relaxed)));
            }
        }
        None
    }
}
