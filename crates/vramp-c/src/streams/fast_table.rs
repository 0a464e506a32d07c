//! Finding a registered stream's instance with no lock, for the fast path.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use device_cache::Instance;
use gpu_sys::RawStream;

/// PyTorch has at most 256 streams on a device.
const SLOTS: usize = 512;
/// A stream that finds so many slots taken goes without, and takes the slow path.
const MAX_PROBES: usize = 32;
/// No stream has this handle.
const VACANT: usize = usize::MAX;

/// A slot keeps its handle for good, so a search never misses one that is there. The driver reuses
/// the handles of destroyed streams, so they do not pile up.
pub(super) struct FastTable([Slot; SLOTS]);

struct Slot {
    handle: AtomicUsize,
    is_set: AtomicBool,
    /// Written only while `is_set` is false, and read only while it is true.
    instance: UnsafeCell<Option<Instance>>,
}

// SAFETY: the contracts of `get` and `replace` keep a write apart from all other accesses.
unsafe impl Sync for FastTable where Instance: Send + Sync {}

impl FastTable {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Slot {
            handle: VACANT.into(),
            is_set: false.into(),
            instance: None.into(),
        }))
    }

    /// # Safety
    /// The instance must not be [replaced](Self::replace) while the result is in use.
    #[inline(always)]
    pub unsafe fn get(&self, stream: RawStream) -> Option<&Instance> {
        let (handle, first) = first_slot(stream);
        let slot = match &self.0[first] {
            slot if slot.handle.load(Acquire) == handle => slot,
            _ => self.probe(stream).filter(|slot| slot.handle.load(Acquire) == handle)?,
        };
        // SAFETY: it is set, and the caller keeps it so.
        slot.is_set.load(Acquire).then(|| unsafe { &*slot.instance.get() })?.as_ref()
    }

    /// Returns the instance that the stream had.
    ///
    /// # Safety
    /// No other call of this may be under way. If the stream has an instance, no thread may be using it.
    pub unsafe fn replace(
        &self,
        stream: RawStream,
        instance: Option<Instance>,
    ) -> Option<Instance> {
        let (slot, is_set) = (self.probe(stream)?, instance.is_some());
        slot.handle.store(first_slot(stream).0, Release);
        slot.is_set.store(false, Release);
        // SAFETY: passed on to the caller.
        let old = unsafe { slot.instance.get().replace(instance) };
        slot.is_set.store(is_set, Release);
        old
    }

    /// The stream's slot, or the vacant one that it would get.
    #[inline(never)]
    fn probe(&self, stream: RawStream) -> Option<&Slot> {
        let (handle, first) = first_slot(stream);
        let mut slots = (first..first + MAX_PROBES).map(|index| &self.0[index % SLOTS]);
        slots.find(|slot| [handle, VACANT].contains(&slot.handle.load(Acquire)))
    }
}

/// The handle as a number, and where a search for it begins.
#[inline(always)]
fn first_slot(stream: RawStream) -> (usize, usize) {
    let handle = stream.as_ptr().addr();
    (handle, ((handle as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize)
}
