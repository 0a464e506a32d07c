//! The slot that each thread has, for biased locks and for data that is kept by thread.
//!
//! A program finds it in a thread-local. In a shared library each use of one calls `__tls_get_addr`,
//! so the C library's hot paths hash the CPU's thread pointer instead, once for each call.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossbeam_utils::CachePadded;

/// Further threads have no slot, and take every lock by its mutex.
const SLOTS: usize = 2048;

/// What other threads may read of one thread. Only that thread writes it.
#[derive(Debug)]
pub(super) struct ThreadSlot {
    /// The address of the lock that the thread is inside as its owner, or zero.
    pub inside: AtomicUsize,
    /// The thread's pointer, or zero if the slot is vacant.
    thread: AtomicUsize,
    index: AtomicUsize,
}

/// The next holder of a slot inherits its biases, which is harmless.
static TABLE: [CachePadded<ThreadSlot>; SLOTS] =
    [const { CachePadded::new(ThreadSlot::vacant()) }; SLOTS];
static IS_INDEX_TAKEN: [AtomicBool; SLOTS] = [const { AtomicBool::new(false) }; SLOTS];

thread_local! {
    static SLOT: Cell<Option<&'static ThreadSlot>> = const { Cell::new(None) };
    static VACATE_ON_EXIT: VacateOnExit = const { VacateOnExit };
}

struct VacateOnExit;

impl ThreadSlot {
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.index.load(Relaxed)
    }

    const fn vacant() -> Self {
        Self {
            inside: AtomicUsize::new(0),
            thread: AtomicUsize::new(0),
            index: AtomicUsize::new(0),
        }
    }
}

/// The thread's slot, if it has taken one.
#[inline(always)]
pub(super) fn current_slot() -> Option<&'static ThreadSlot> {
    SLOT.get()
}

/// The same, for a shared library.
#[inline(always)]
pub(super) fn slot_by_thread_pointer() -> Option<&'static ThreadSlot> {
    let slot = &*TABLE[first_choice()];
    if slot.thread.load(Relaxed) == thread_pointer() { Some(slot) } else { take_slot() }
}

/// The thread's slot, which is taken on first use. A thread that is ending gets none.
#[cold]
pub(super) fn take_slot() -> Option<&'static ThreadSlot> {
    if SLOT.get().is_none() && VACATE_ON_EXIT.try_with(|_| ()).is_ok() {
        let take = |it: &&ThreadSlot| {
            it.thread.compare_exchange(0, thread_pointer(), Acquire, Relaxed).is_ok()
        };
        let slot = (0..SLOTS).map(|probe| &*TABLE[(first_choice() + probe) % SLOTS]).find(take)?;
        let index = IS_INDEX_TAKEN.iter().position(|is_taken| !is_taken.swap(true, Acquire));
        slot.index.store(index.unwrap_or(usize::MAX), Relaxed);
        SLOT.set(Some(slot));
    }
    SLOT.get()
}

impl Drop for VacateOnExit {
    fn drop(&mut self) {
        if let Some(slot) = SLOT.take() {
            if let Some(is_taken) = IS_INDEX_TAKEN.get(slot.index.load(Relaxed)) {
                is_taken.store(false, Release);
            }
            slot.thread.store(0, Release);
        }
    }
}

#[inline(always)]
fn first_choice() -> usize {
    ((thread_pointer() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize
}

/// An address that no other live thread has.
#[inline(always)]
fn thread_pointer() -> usize {
    let pointer: usize;
    // SAFETY: on x86-64 Linux, `fs` points to the thread's control block, which begins with its own address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nomem, nostack, preserves_flags, pure));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        // Other targets reach thread-locals through descriptors, which are quick.
        pointer = SLOT.with(|slot| std::ptr::from_ref(slot).addr());
    }
    pointer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_threads_share_no_slot_and_no_index_and_ended_ones_leave_theirs() {
        // So many that some want the same slot.
        const THREADS: usize = 300;
        for _ in 0..8 {
            let all_alive = &std::sync::Barrier::new(THREADS);
            let identify = move || {
                let slot = slot_by_thread_pointer().unwrap();
                assert!(current_slot().is_some_and(|it| std::ptr::eq(it, slot)));
                let own = (std::ptr::from_ref(slot).addr(), slot.index());
                all_alive.wait();
                own
            };
            let (mut slots, mut indices): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
                let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(identify)).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
            });
            for values in [&mut slots, &mut indices] {
                values.sort_unstable();
                assert!(values.windows(2).all(|pair| pair[0] != pair[1]));
            }
            assert!(indices[THREADS - 1] < 2 * THREADS);
        }
    }
}
