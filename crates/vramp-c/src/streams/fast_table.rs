//! Finding a registered stream's instance with no lock, for the fast path.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use device_cache::Instance;
use gpu_sys::RawStream;

/// PyTorch has at most 256 streams on a device.
const SLOTS: usize = 1024;
/// A stream that finds so many slots taken goes without, and takes the slow path.
const MAX_PROBES: usize = 16;
/// No stream has this handle.
const VACANT: usize = usize::MAX;

/// A slot keeps its handle for good, so a search never misses one that is there. The driver reuses
/// the handles of destroyed streams, so they do not pile up.
pub(super) struct FastTable(Box<[Slot; SLOTS]>);

struct Slot {
    handle: AtomicUsize,
    /// Null while the stream is not registered.
    instance: AtomicPtr<Instance>,
}

impl FastTable {
    pub fn new() -> Self {
        let vacant = || Slot { handle: AtomicUsize::new(VACANT), instance: AtomicPtr::default() };
        Self(Box::new(std::array::from_fn(|_| vacant())))
    }

    /// # Safety
    /// The instance must not be [unset](Self::set) while the result is in use.
    #[inline(always)]
    pub unsafe fn get(&self, stream: RawStream) -> Option<&Instance> {
        let (slot, true) = self.slot_of(stream)? else { return None };
        // SAFETY: whoever set it keeps it alive until then.
        unsafe { slot.instance.load(Ordering::Acquire).as_ref() }
    }

    /// The caller holds the lock of the registered streams.
    ///
    /// # Safety
    /// The instance must stay where it is until it has been unset.
    pub unsafe fn set(&self, stream: RawStream, instance: Option<&Instance>) {
        if let Some((slot, _)) = self.slot_of(stream) {
            slot.handle.store(stream.as_ptr().addr(), Ordering::Release);
            let instance = instance.map_or(std::ptr::null(), std::ptr::from_ref);
            slot.instance.store(instance.cast_mut(), Ordering::Release);
        }
    }

    /// Its slot and true, or the vacant one that it would get and false.
    #[inline(always)]
    fn slot_of(&self, stream: RawStream) -> Option<(&Slot, bool)> {
        let handle = stream.as_ptr().addr();
        let first = (handle as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2());
        (0..MAX_PROBES).find_map(|probe| {
            let slot = &self.0[(first as usize + probe) % SLOTS];
            let found = slot.handle.load(Ordering::Acquire);
            (found == handle || found == VACANT).then_some((slot, found == handle))
        })
    }
}
