//! Finding a live block by a pointer to it or into it.

mod stripe;

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;

use crate::lock::{BiasedLock, CurrentThread, rank, thread_index};
use stripe::Stripe;

/// Further threads share stripes.
const STRIPES: usize = 64;

/// Live blocks by their first address. Each closure runs under the lock of its block's stripe.
///
/// A block goes in the stripe of the thread that adds it, so threads that free their own blocks share
/// nothing. A thread that lacks a block asks the stripe where it last found another thread's, and
/// then the rest. No call's cost grows with the number of blocks, but for a logarithm when the
/// pointer is not a block's start. Such a call also sorts in the blocks that have replaced others
/// since the last one.
#[derive(Debug)]
pub struct PointerTable<T> {
    stripes: [CachePadded<Entry<T>>; STRIPES],
    /// No stripe from this one on has had a block.
    used: AtomicUsize,
}

#[derive(Debug)]
struct Entry<T> {
    stripe: BiasedLock<rank::PointerStripe, Stripe<T>>,
    /// Where this stripe's thread last found another's block.
    partner: AtomicUsize,
}

impl<T> Default for PointerTable<T> {
    fn default() -> Self {
        let entry =
            |_| CachePadded::new(Entry { stripe: BiasedLock::default(), partner: 0.into() });
        Self { stripes: std::array::from_fn(entry), used: AtomicUsize::new(0) }
    }
}

impl<T> PointerTable<T> {
    /// Adds the block that starts at `ptr`. Live blocks do not overlap.
    pub fn insert(&self, ptr: u64, block: T) {
        CurrentThread::with_index(|thread| self.insert_as(thread, ptr, block));
    }

    /// The same, for a hot path that has looked its thread up.
    #[inline(always)]
    pub fn insert_as(&self, thread: CurrentThread<'_>, ptr: u64, block: T) {
        // A drop during a panic would need its address, and so keep it out of the registers.
        let block = ManuallyDrop::new(block);
        self.insert_with(
            thread,
            ptr,
            #[inline(always)]
            || ManuallyDrop::into_inner(block),
        );
    }

    /// The same for a block that is slow to move, and so is made in its place.
    #[inline(always)]
    pub fn insert_with(&self, thread: CurrentThread<'_>, ptr: u64, make: impl FnOnce() -> T) {
        let own = thread.index() % STRIPES;
        if own >= self.used.load(Ordering::Relaxed) {
            self.used.fetch_max(own + 1, Ordering::Relaxed);
        }
        self.stripes[own].stripe.with_inlined(
            thread,
            #[inline(always)]
            |stripe| std::mem::forget(stripe.add(ptr).replace(make())),
        );
    }

    /// Calls `body` on the block that starts at `ptr` if `thread` has added it. If `body` takes
    /// the block, it is removed.
    #[inline(always)]
    pub fn with_own<U>(
        &self,
        thread: CurrentThread<'_>,
        ptr: u64,
        body: impl FnOnce(&mut Option<T>) -> U,
    ) -> Option<U> {
        self.stripes[thread.index() % STRIPES].stripe.with_inlined(
            thread,
            #[inline(always)]
            |stripe| stripe.with_slot(ptr, body),
        )
    }

    /// Removes the block that starts at `ptr`.
    pub fn remove(&self, ptr: u64) -> Option<T> {
        self.search(|stripe| stripe.with_slot(ptr, Option::take)?)
    }

    /// Calls `body` on the block that starts at `ptr`.
    pub fn at<U>(&self, ptr: u64, body: impl FnOnce(&mut T) -> U) -> Option<U> {
        let mut body = Some(body);
        self.search(|stripe| stripe.with_slot(ptr, |slot| slot.as_mut().map(body.take()?))?)
    }

    /// Calls `body` on the block that `ptr` points into, given each block's length.
    pub fn around<U>(
        &self,
        ptr: u64,
        len: impl Fn(&T) -> usize,
        body: impl FnOnce(&mut T) -> U,
    ) -> Option<U> {
        let mut body = Some(body);
        let mut try_start = |stripe: &mut Stripe<T>, start| {
            stripe.with_slot(start, |slot| {
                let block = slot.as_mut().filter(|block| ptr - start < len(block) as u64)?;
                body.take().map(|body| body(block))
            })?
        };
        // Most pointers are starts, which need no ordered index.
        self.search(|stripe| try_start(stripe, ptr)).or_else(|| {
            self.search(|stripe| stripe.start_below(ptr).and_then(|it| try_start(stripe, it)))
        })
    }

    /// Shows every block to `visit`, in no particular order.
    pub fn for_each(&self, mut visit: impl FnMut(&T)) {
        for entry in &self.stripes[..self.used.load(Ordering::Relaxed)] {
            entry.stripe.with(|stripe| stripe.blocks().for_each(|(_, block)| visit(block)));
        }
    }

    /// The first result of `look`, which is given the stripes that are likeliest first.
    fn search<U>(&self, mut look: impl FnMut(&mut Stripe<T>) -> Option<U>) -> Option<U> {
        let own = thread_index() % STRIPES;
        let Entry { stripe, partner } = &*self.stripes[own];
        stripe.with(&mut look).or_else(|| {
            let (first, used) =
                (partner.load(Ordering::Relaxed), self.used.load(Ordering::Relaxed));
            let mut others = (first..used).chain(0..first).filter(|&index| index != own);
            let (index, found) =
                others.find_map(|it| Some((it, self.stripes[it].stripe.with(&mut look)?)))?;
            if index != first {
                partner.store(index, Ordering::Relaxed);
            }
            Some(found)
        })
    }
}

#[cfg(all(test, not(vramp_loom)))]
mod tests {
    use super::*;

    #[test]
    fn any_thread_finds_a_block_by_any_pointer_into_it_and_by_no_other() {
        let table = &PointerTable::default();
        let find = |ptr| table.around(ptr, |&(_, len)| len, |&mut (start, _)| start);
        let (base, long, all_alive) = (1 << 30, 9 << 20, &std::sync::Barrier::new(3));
        std::thread::scope(|scope| {
            for start in [base, base + long, base + 3 * long] {
                scope.spawn(move || {
                    // Blocks that are gone, within the one that follows.
                    for inner in (start..start + long).step_by(1 << 19) {
                        table.insert(inner, (inner, 512));
                        assert_eq!(find(inner + 511), Some(inner));
                        assert_eq!(table.remove(inner), Some((inner, 512)));
                    }
                    table.insert(start, (start, long as usize));
                    all_alive.wait();
                });
            }
        });
        let ends = [base - 1, base, base + long - 1, base + long, base + 2 * long];
        assert_eq!(ends.map(find), [None, Some(base), Some(base), Some(base + long), None]);
        assert!(table.used.load(Ordering::Relaxed) >= 3);

        assert!(table.remove(base).is_some() && table.remove(base).is_none());
        assert_eq!((find(base + 1), table.at(base, |_| ())), (None, None));
    }
}
