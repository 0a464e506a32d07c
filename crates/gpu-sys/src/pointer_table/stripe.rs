//! One thread's part of a pointer table.
//!
//! It is a chained hash table over a slab. `HashMap` spreads its values over its whole capacity, and
//! a real job touches so many addresses that most calls would miss the CPU's cache. Here the slot of
//! the block freed last serves the next one, and an insertion compares nothing.

use std::collections::BTreeSet;

const NONE: u32 = u32::MAX;
const MIN_BUCKETS: usize = 64;
/// The ordered index is dropped once it has taken this many keys more than twice the slots.
const INDEX_SLACK: usize = 1024;

#[derive(Debug)]
struct Slot<T> {
    ptr: u64,
    /// The next in its bucket, or the next spare one.
    next: u32,
    block: Option<T>,
}

#[derive(Debug)]
pub(super) struct Stripe<T> {
    slots: Vec<Slot<T>>,
    /// The first slot of each chain. They are a power of two, and at least four times the slots.
    buckets: Box<[u32]>,
    first_spare: u32,
    /// Kept only while pointers into blocks are being asked about.
    index: Option<Box<OrderedIndex>>,
}

/// The starts of all live blocks, and of some freed ones. A free never has to touch it.
#[derive(Debug)]
struct OrderedIndex {
    sorted: BTreeSet<u64>,
    /// Those that were added since the last question.
    unsorted: Vec<u64>,
}

impl<T> Default for Stripe<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), buckets: [NONE].into(), first_spare: NONE, index: None }
    }
}

impl<T> Stripe<T> {
    /// The empty place for a new block at `ptr`, which the caller fills.
    #[inline(always)]
    pub fn add(&mut self, ptr: u64) -> &mut Option<T> {
        if self.first_spare == NONE || self.index.is_some() {
            self.prepare_for(ptr);
        }
        let (index, bucket) = (self.first_spare, self.bucket_of(ptr));
        let slot = &mut self.slots[index as usize];
        self.first_spare = slot.next;
        (slot.ptr, slot.next) = (ptr, std::mem::replace(&mut self.buckets[bucket], index));
        &mut slot.block
    }

    /// Calls `body` on the block that starts at `ptr`, which is removed if `body` takes it.
    #[inline(always)]
    pub fn with_slot<U>(&mut self, ptr: u64, body: impl FnOnce(&mut Option<T>) -> U) -> Option<U> {
        let bucket = self.bucket_of(ptr);
        let (mut previous, mut index) = (NONE, self.buckets[bucket]);
        let mut slot = self.slots.get_mut(index as usize)?;
        while slot.ptr != ptr {
            (previous, index) = (index, slot.next);
            slot = self.slots.get_mut(index as usize)?;
        }
        let outcome = body(&mut slot.block);
        if slot.block.is_none() {
            let next = std::mem::replace(&mut slot.next, self.first_spare);
            self.first_spare = index;
            match self.slots.get_mut(previous as usize) {
                Some(previous) => previous.next = next,
                None => self.buckets[bucket] = next,
            }
        }
        Some(outcome)
    }

    /// The start of the last block that begins at or below `ptr`.
    pub fn start_below(&mut self, ptr: u64) -> Option<u64> {
        let mut index = self.index.take().unwrap_or_else(|| {
            Box::new(OrderedIndex {
                sorted: self.blocks().map(|(it, _)| it).collect(),
                unsorted: Vec::new(),
            })
        });
        index.sorted.extend(index.unsorted.drain(..));
        let found = loop {
            match index.sorted.range(..=ptr).next_back() {
                Some(&start) if self.with_slot(start, |_| ()).is_none() => {
                    index.sorted.remove(&start)
                }
                found => break found.copied(),
            };
        };
        self.index = Some(index);
        found
    }

    pub fn blocks(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.ptr, slot.block.as_ref()?)))
    }

    /// Makes sure of a spare slot, and tells the index.
    #[cold]
    fn prepare_for(&mut self, ptr: u64) {
        if let Some(index) = &mut self.index {
            index.unsorted.push(ptr);
            // So many insertions pay for building it anew.
            if index.sorted.len() + index.unsorted.len() > 2 * self.slots.len() + INDEX_SLACK {
                self.index = None;
            }
        }
        if self.first_spare != NONE {
            return;
        }
        if 4 * (self.slots.len() + 1) > self.buckets.len() {
            self.buckets = vec![NONE; (2 * self.buckets.len()).max(MIN_BUCKETS)].into();
            for index in 0..self.slots.len() {
                let bucket = self.bucket_of(self.slots[index].ptr);
                self.slots[index].next = std::mem::replace(&mut self.buckets[bucket], index as u32);
            }
        }
        self.first_spare = self.slots.len() as u32;
        self.slots.push(Slot { ptr, next: NONE, block: None });
    }

    #[inline(always)]
    fn bucket_of(&self, ptr: u64) -> usize {
        ((ptr >> 8).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & (self.buckets.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_never_recur_neither_grow_it_nor_lose_a_block() {
        for live in [1, 300, 5_000] {
            let mut stripe = Stripe::default();
            for number in 0..118_000_u64 {
                *stripe.add(number * 512) = Some(number);
                if let Some(oldest) = number.checked_sub(live) {
                    assert_eq!(stripe.with_slot(oldest * 512, Option::take), Some(Some(oldest)));
                }
                if number % 30_000 < 100 {
                    assert_eq!(stripe.start_below(number * 512 + 9), Some(number * 512));
                    assert_eq!(stripe.start_below(0), (number < live).then_some(0));
                }
            }
            assert_eq!(
                (stripe.blocks().count(), stripe.slots.len()),
                (live as usize, live as usize + 1)
            );
            assert!(stripe.index.is_none(), "with {live} live");
        }
    }
}
