//! Small blocks freed a moment ago, kept whole for the next request of the same size.
//!
//! That spares a merge and a split, and touches no metadata of the heap, which with a million
//! live blocks is mostly outside the CPU's caches.

use crate::heap::{Block, BlockId, Heap};
use crate::request::{ALIGNMENT, MAX_SMALL};

const SIZES: usize = MAX_SMALL as usize / ALIGNMENT;
/// Ends a list, and is the number of slots.
const NONE: u8 = u8::MAX;

#[derive(Debug)]
struct Slot {
    block: Block,
    /// Zero in a spare slot.
    size: u32,
    next: u8,
}

#[derive(Debug)]
pub(crate) struct Recent {
    slots: Vec<Slot>,
    first_spare: u8,
    first_of_size: [u8; SIZES],
}

#[inline(always)]
fn list_of(size: u64) -> usize {
    size as usize / ALIGNMENT % SIZES
}

impl Recent {
    pub fn new() -> Self {
        let slots = Vec::with_capacity(NONE.into());
        Self { slots, first_spare: NONE, first_of_size: [NONE; SIZES] }
    }

    #[inline(always)]
    pub fn take(&mut self, size: u64) -> Option<Block> {
        let first = &mut self.first_of_size[list_of(size)];
        let index = *first;
        let slot = self.slots.get_mut(usize::from(index))?;
        *first = std::mem::replace(&mut slot.next, self.first_spare);
        slot.size = 0;
        self.first_spare = index;
        Some(slot.block)
    }

    /// Keeps a block, unless every slot is taken.
    #[inline(always)]
    pub fn keep(&mut self, block: Block, size: u64) -> bool {
        let (first, used) = (&mut self.first_of_size[list_of(size)], self.slots.len());
        let slot = Slot { block, size: size as u32, next: *first };
        if let Some(spare) = self.slots.get_mut(usize::from(self.first_spare)) {
            *first = self.first_spare;
            self.first_spare = std::mem::replace(spare, slot).next;
        } else if used < NONE.into() {
            *first = used as u8;
            self.slots.push(slot);
        } else {
            return false;
        }
        true
    }

    /// Frees every kept block into `heap`.
    pub fn flush(&mut self, heap: &mut Heap, stamp: u64) {
        self.first_spare = NONE;
        for slot in self.slots.drain(..).filter(|slot| slot.size != 0) {
            self.first_of_size[list_of(slot.size.into())] = NONE;
            heap.free(slot.block.id, stamp);
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.slots.iter().filter(|slot| slot.size != 0).map(|slot| slot.block.id)
    }

    pub fn bytes(&self) -> u64 {
        self.slots.iter().map(|slot| u64::from(slot.size)).sum()
    }
}
