//! Address ranges from `cuMemAddressReserve`, and mapping pages into them.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_sys::{AddressRange, Device, DevicePtr, ErrorKind, Mapping, Page, Result};

#[derive(Debug, Default)]
pub(crate) struct Addresses {
    reservations: BTreeMap<DevicePtr, AddressRange>,
    pub driver_calls: u64,
}

impl Addresses {
    /// Reserves `step` addresses, or `len` if that is more, or fewer down to `len` if it must.
    ///
    /// The result leaves out the reservation's last granule, so that no run of pages spans two.
    pub fn reserve(&mut self, device: &Device, len: u64, step: u64) -> Result<Range<DevicePtr>> {
        let granule = device.page_granularity().unwrap_or(1) as u64;
        let mut size = step.max(len).next_multiple_of(granule);
        let reservation = loop {
            self.driver_calls += 1;
            match device.reserve_addresses((size + granule) as usize) {
                // A process may be limited in its address space too.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > len => {
                    size = (size / 4 / granule * granule).max(len);
                }
                outcome => break outcome?,
            }
        };
        let start = reservation.start();
        self.reservations.insert(start, reservation);
        Ok(start..start + size)
    }

    pub fn reserve_at(&mut self, device: &Device, range: Range<DevicePtr>) -> Result<()> {
        self.driver_calls += 1;
        let len = range.end.saturating_sub(range.start) as usize;
        self.reservations.insert(range.start, device.reserve_addresses_at(range.start, len)?);
        Ok(())
    }

    /// Frees the reservation that begins at `start`, once nothing is mapped in it.
    pub fn forget(&mut self, start: DevicePtr) {
        self.reservations.remove(&start);
    }

    /// Maps `pages` side by side from `at` on.
    pub fn map(&mut self, at: DevicePtr, pages: &[&Page]) -> Result<Vec<Mapping>> {
        let (_, reservation) =
            self.reservations.range(..=at).next_back().expect("addresses come from a reservation");
        // `cuMemMap` for each, and one `cuMemSetAccess`.
        self.driver_calls += pages.len() as u64 + 1;
        reservation.map_adjacent(at, pages)
    }

    /// Removes the mapping if there is one. After a failure it stays.
    pub fn unmap(&mut self, mapping: &mut Option<Mapping>) -> Result<()> {
        self.driver_calls += u64::from(mapping.is_some());
        mapping.as_mut().map_or(Ok(()), Mapping::unmap).map(|()| *mapping = None)
    }
}
