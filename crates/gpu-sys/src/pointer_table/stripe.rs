//! One thread's part of a pointer table.
//!
//! It is a chained hash table over a slab. `HashMap` spreads its values over its whole capacity, and
//! a real job touches so many addresses that most calls would miss the CPU's cache. Here the slot of
//! the block freed last serves the next one, and an insertion compares nothing.
//!
//! A pointer into a block needs an ordered index too, which is too slow to update at every call. So
//! a new slot enters it at once, but a reused slot is only listed, and enters at the next question
//! about such a pointer. A loop that reuses the same slots then never touches the index, and a
//! question does no work for blocks that have stayed since the last one.

use std::collections::BTreeSet;

const NONE: u32 = u32::MAX;
const MIN_BUCKETS: usize = 64;

#[derive(Debug)]
struct Slot<T> {
    ptr: u64,
    /// The next in its bucket, or the next spare one.
    next: u32,
    /// Whether it is in `Stripe::unsorted`.
    is_unsorted: bool,
    block: Option<T>,
}

#[derive(Debug)]
pub(super) struct Stripe<T> {
    slots: Vec<Slot<T>>,
    /// The first slot of each chain. They are a power of two, and at least four times the slots.
    buckets: Box<[u32]>,
    first_spare: u32,
    /// The start and slot of each live block that is not in `unsorted`, and of some freed ones. A
    /// free never has to touch it.
    sorted: BTreeSet<(u64, u32)>,
    /// The slots that have been reused since the last question.
    unsorted: Vec<u32>,
}

impl<T> Default for Stripe<T> {
    fn default() -> Self {
        let (slots, sorted, unsorted) = Default::default();
        Self { slots, buckets: [NONE].into(), first_spare: NONE, sorted, unsorted }
    }
}

impl<T> Stripe<T> {
    /// The empty place for a new block at `ptr`, which the caller fills.
    #[inline(always)]
    pub fn add(&mut self, ptr: u64) -> &mut Option<T> {
        if !self.slots.get(self.first_spare as usize).is_some_and(|slot| slot.is_unsorted) {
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
        for index in self.unsorted.drain(..) {
            let slot = &mut self.slots[index as usize];
            slot.is_unsorted = false;
            self.sorted.extend(slot.block.is_some().then_some((slot.ptr, index)));
        }
        loop {
            let &(start, index) = self.sorted.range(..=(ptr, NONE)).next_back()?;
            if self.slots[index as usize].block.is_some() {
                return Some(start);
            }
            self.sorted.remove(&(start, index));
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.ptr, slot.block.as_ref()?)))
    }

    /// Makes sure of a spare slot, and that the ordered index will learn of its block at `ptr`.
    #[cold]
    fn prepare_for(&mut self, ptr: u64) {
        if let Some(slot) = self.slots.get_mut(self.first_spare as usize) {
            self.sorted.remove(&(slot.ptr, self.first_spare));
            slot.is_unsorted = true;
            return self.unsorted.push(self.first_spare);
        }
        if 4 * (self.slots.len() + 1) > self.buckets.len() {
            self.buckets = vec![NONE; (2 * self.buckets.len()).max(MIN_BUCKETS)].into();
            for index in 0..self.slots.len() {
                let bucket = self.bucket_of(self.slots[index].ptr);
                self.slots[index].next = std::mem::replace(&mut self.buckets[bucket], index as u32);
            }
        }
        self.first_spare = self.slots.len() as u32;
        self.slots.push(Slot { ptr, next: NONE, is_unsorted: false, block: None });
        self.sorted.insert((ptr, self.first_spare));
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
            assert!(stripe.sorted.len() + stripe.unsorted.len() <= stripe.slots.len());
        }
    }

    #[test]
    fn the_first_question_has_only_the_reused_slots_to_sort() {
        let mut stripe = Stripe::default();
        for number in 0..10_000_u64 {
            *stripe.add(number * 512) = Some(());
        }
        for number in 10_000..20_000 {
            *stripe.add(number * 512) = Some(());
            assert_eq!(stripe.with_slot(number * 512, Option::take), Some(Some(())));
        }
        assert_eq!((stripe.sorted.len(), stripe.unsorted.len()), (10_000, 1));
        assert_eq!(stripe.start_below(u64::MAX), Some(9_999 * 512));
    }

    #[test]
    fn it_agrees_with_an_ordered_set_when_addresses_move_between_slots() {
        let (mut stripe, mut live) = (Stripe::default(), BTreeSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let ptr = random.u64(..40) * 512;
            if random.u8(..8) == 0 {
                assert_eq!(stripe.start_below(ptr), live.range(..=ptr).next_back().copied());
            } else if live.remove(&ptr) {
                assert_eq!(stripe.with_slot(ptr, Option::take), Some(Some(())));
            } else {
                live.insert(ptr);
                *stripe.add(ptr) = Some(());
            }
        }
    }
}
