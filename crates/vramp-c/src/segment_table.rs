//! The segments of a device: its memory that is not made of mapped pages.

use std::collections::BTreeMap;
use std::ops::Range;

use device_cache::Reservation;
use gpu_sys::DevicePtr;
use gpu_sys::lock::{Mutex, rank};

/// The number of a graph pool, or `None` for the cache. A pool's own allocator may hand out the idle
/// memory of another pool, so an address alone does not name a segment.
type PoolNumber = Option<u64>;

#[derive(Default)]
pub(crate) struct SegmentTable(Mutex<rank::Leaf, State>);

#[derive(Default)]
struct State {
    /// The length and the serial of each.
    by_start: BTreeMap<(PoolNumber, DevicePtr), (u64, u64)>,
    added: u64,
}

impl SegmentTable {
    pub fn add(&self, segment: &Reservation) {
        let state = &mut *self.0.lock();
        state.added += 1;
        state.by_start.insert(key_of(segment), (segment.len as u64, state.added));
    }

    pub fn remove(&self, segment: &Reservation) {
        self.0.lock().by_start.remove(&key_of(segment));
    }

    /// The segment of that pool around `ptr`, and how many had been got when it was.
    pub fn around(&self, pool: PoolNumber, ptr: DevicePtr) -> Option<(Range<DevicePtr>, u64)> {
        let state = self.0.lock();
        let (&(_, start), &(len, serial)) =
            state.by_start.range((pool, 0)..=(pool, ptr)).next_back()?;
        (ptr < start + len).then_some((start..start + len, serial))
    }
}

fn key_of(segment: &Reservation) -> (PoolNumber, DevicePtr) {
    (segment.private_pool.map(|id| id.get()), segment.ptr)
}
