//! Finding a live block by a pointer to it or into it.

mod slots;

use std::collections::BTreeSet;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_utils::CachePadded;

use crate::lock::{BiasedLock, Mutex, rank};
use slots::{KeyChange, Slots};

/// Blocks that start within the same 2 MiB share a stripe. No page is shorter, and a page serves one
/// stream at a time, so threads on different streams seldom meet.
const STRIPE_SHIFT: u32 = 21;
const STRIPES: usize = 1024;

type Stripe<T> = CachePadded<BiasedLock<rank::PointerStripe, Slots<T>>>;

/// Live blocks by their first address. Each closure runs under the lock of its block's stripe.
///
/// Finding a block by its start takes constant time. Finding it by any other pointer takes an
/// ordered index, which is kept from the first such question on.
#[derive(Debug)]
pub struct PointerTable<T> {
    stripes: Box<[Stripe<T>; STRIPES]>,
    /// The keys of all slots, empty ones too, so that a block at a recurring address leaves it alone.
    index: Mutex<rank::PointerIndex, BTreeSet<u64>>,
    keeps_index: AtomicBool,
    index_is_built: Once,
}

impl<T> Default for PointerTable<T> {
    fn default() -> Self {
        let stripes: Box<[_]> = (0..STRIPES).map(|_| Stripe::default()).collect();
        Self {
            stripes: stripes.try_into().unwrap_or_else(|_| unreachable!("they were counted")),
            index: Mutex::default(),
            keeps_index: AtomicBool::new(false),
            index_is_built: Once::new(),
        }
    }
}

impl<T> PointerTable<T> {
    /// Adds the block that starts at `ptr`. Live blocks do not overlap.
    #[inline(always)]
    pub fn insert(&self, ptr: u64, block: T) {
        drop(self.stripe(ptr).with(
            #[inline(always)]
            |slots| slots.insert(ptr, block, |change| self.update_index(change)),
        ));
    }

    /// Removes the block that starts at `ptr`.
    #[inline(always)]
    pub fn remove(&self, ptr: u64) -> Option<T> {
        self.stripe(ptr).with(
            #[inline(always)]
            |slots| slots.0.get_mut(&ptr)?.take(),
        )
    }

    /// Calls `body` on the block that starts at `ptr`.
    pub fn at<U>(&self, ptr: u64, body: impl FnOnce(&mut T) -> U) -> Option<U> {
        self.stripe(ptr).with(|slots| slots.0.get_mut(&ptr)?.as_mut().map(body))
    }

    /// Calls `body` on the block that `ptr` points into, given each block's length.
    pub fn around<U>(
        &self,
        ptr: u64,
        len: impl Fn(&T) -> usize,
        body: impl FnOnce(&mut T) -> U,
    ) -> Option<U> {
        let (mut body, mut start) = (Some(body), ptr);
        loop {
            let found = self.stripe(start).with(|slots| {
                if let Some(block) = slots.0.get_mut(&start)? {
                    let holds = ptr - start < len(block) as u64;
                    return Some(body.take().filter(|_| holds).map(|body| body(block)));
                }
                // A long block may cover many empty slots, which only one search is to pass.
                slots.0.remove(&start);
                self.update_index(KeyChange::Removed(start));
                None
            });
            match found {
                Some(outcome) => return outcome,
                None => start = self.key_below(start)?,
            }
        }
    }

    /// Shows every block to `visit`, in no particular order.
    pub fn for_each(&self, mut visit: impl FnMut(&T)) {
        for stripe in self.stripes.iter() {
            stripe.with(|slots| slots.0.values().flatten().for_each(&mut visit));
        }
    }

    fn key_below(&self, ptr: u64) -> Option<u64> {
        self.index_is_built.call_once(|| {
            // Each stripe's lock orders this store before that stripe's later changes.
            self.keeps_index.store(true, Ordering::Relaxed);
            for stripe in self.stripes.iter() {
                stripe.with(|slots| self.index.lock().extend(slots.0.keys()));
            }
        });
        self.index.lock().range(..ptr).next_back().copied()
    }

    fn update_index(&self, change: KeyChange) {
        if self.keeps_index.load(Ordering::Relaxed) {
            match change {
                KeyChange::Added(key) => self.index.lock().insert(key),
                KeyChange::Removed(key) => self.index.lock().remove(&key),
            };
        }
    }

    /// Neighbouring pages never share a stripe. The higher bits keep the first pages of different
    /// address ranges apart.
    #[inline(always)]
    fn stripe(&self, ptr: u64) -> &Stripe<T> {
        let page = (ptr >> STRIPE_SHIFT) as usize;
        &self.stripes[(page ^ (page / STRIPES).wrapping_mul(389)) % STRIPES]
    }
}

#[cfg(all(test, not(vramp_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_found_by_any_pointer_into_it_and_by_no_other() {
        let table = PointerTable::default();
        let find = |ptr| table.around(ptr, |&(_, len)| len, |&mut (start, _)| start);
        let (base, long) = (1 << 30, 9 << 20);
        for start in (base..base + long).step_by(1 << 19) {
            table.insert(start, (start, 512));
            assert_eq!(table.remove(start), Some((start, 512)));
        }
        table.insert(base, (base, long as usize));
        assert_eq!(
            [base - 1, base, base + long - 1, base + long].map(find),
            [None, Some(base), Some(base), None]
        );
        assert_eq!(table.index.lock().len(), 1);

        table.insert(base + long, (base + long, 8));
        assert_eq!(find(base + long + 7), Some(base + long));
        assert!(table.remove(base).is_some() && table.remove(base).is_none());
        assert_eq!((find(base + 1), table.at(base, |_| ())), (None, None));
    }
}
