//! Virtual memory.

use crate::machine::*;

/// The start of `CUmemAllocationProp`, up to the kind of its location.
type Properties = [u32; 3];
const HOST_NUMA: u32 = 3;

export! { machine;
    fn cuMemGetAllocationGranularity(out: *mut usize, _: Handle, _: u32) {
        put(out, machine.gpu.device.page_granularity().ok_or(NOT_SUPPORTED)?)?
    }
    fn cuMemAddressReserve(out: *mut u64, len: usize, _: usize, _: u64, _: u64) {
        let range = machine.gpu.device.reserve_addresses(len)?;
        put(out, range.start())?;
        machine.reservations.insert(range.start(), range)
    }
    fn cuMemAddressFree(start: u64, _: usize) { machine.reservations.remove(&start).ok_or(INVALID_VALUE)? }
    fn cuMemCreate(out: *mut Handle, len: usize, properties: *const Properties, _: u64) {
        let device = &machine.gpu.device;
        let page = if (*properties)[2] == HOST_NUMA { device.create_host_page(len) } else { device.create_page(len) }?;
        put(out, machine.new_handle())?;
        machine.pages.insert(*out, page)
    }
    fn cuMemRelease(page: Handle) { machine.pages.remove(&page).ok_or(INVALID_VALUE)?.release()? }
    fn cuMemMap(at: u64, _: usize, _: usize, page: Handle, _: u64) {
        let (_, range) = machine.reservations.range(..=at).next_back().ok_or(INVALID_VALUE)?;
        machine.mappings.insert(at, range.map(at, machine.pages.get(&page).ok_or(INVALID_VALUE)?)?)
    }
    // Mapping has granted it.
    fn cuMemSetAccess(at: u64, _: usize, _: Handle, _: usize) { require(machine.mappings.contains_key(&at))? }
    fn cuMemUnmap(at: u64, _: usize) { machine.mappings.remove(&at).ok_or(INVALID_VALUE)?.unmap()? }
}
