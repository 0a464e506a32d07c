//! The driver's calls for mapped memory, as a pool's own allocator makes them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use gpu_sys::{AddressRange, Mapping, Page};

use crate::{device, export, lock};

const INVALID_VALUE: c_int = 1;

static RESERVATIONS: Mutex<BTreeMap<u64, AddressRange>> = Mutex::new(BTreeMap::new());
static MAPPINGS: Mutex<BTreeMap<u64, Mapping>> = Mutex::new(BTreeMap::new());

export! {
    fn cuMemAddressReserve(start: *mut u64, len: usize, _: usize, _: u64, _: u64) {
        let range = device()?.reserve_addresses(len)?;
        *start = range.start();
        lock(&RESERVATIONS).insert(range.start(), range);
    }
    fn cuMemAddressFree(start: u64, _: usize) { lock(&RESERVATIONS).remove(&start); }
    fn cuMemCreate(page: *mut *mut Page, len: usize, _: *const c_void, _: u64) {
        *page = Box::into_raw(Box::new(device()?.create_page(len)?))
    }
    fn cuMemRelease(page: *mut Page) { Box::from_raw(page).release()? }
    fn cuMemMap(start: u64, _: usize, _: usize, page: *const Page, _: u64) {
        let reservations = lock(&RESERVATIONS);
        let Some((_, range)) = reservations.range(..=start).next_back() else { return Ok(INVALID_VALUE) };
        lock(&MAPPINGS).insert(start, range.map(start, &*page)?);
    }
    // A mapping is open to its device from the start.
    fn cuMemSetAccess(_: u64, _: usize, _: *const c_void, _: usize) {}
    fn cuMemUnmap(start: u64, _: usize) {
        let Some(mut mapping) = lock(&MAPPINGS).remove(&start) else { return Ok(INVALID_VALUE) };
        mapping.unmap()?
    }
}
