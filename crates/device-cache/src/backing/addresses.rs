//! Reserved addresses, and which of them have nothing mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_sys::{AddressRange, Device, DevicePtr, ErrorKind, Mapping, Page, Result};
use rangemap::RangeSet;

pub(super) struct AddressSpace {
    device: Device,
    /// How much is reserved at a time.
    step: u64,
    reservations: BTreeMap<DevicePtr, AddressRange>,
    /// Never includes a reservation's last granule, so no run of pages spans two of them.
    vacant: RangeSet<DevicePtr>,
    pub driver_calls: u64,
}

impl AddressSpace {
    pub fn new(device: &Device, step: u64) -> Self {
        let (reservations, vacant) = Default::default();
        Self { device: device.clone(), step, reservations, vacant, driver_calls: 0 }
    }

    /// How many vacant addresses follow from `start` on.
    pub fn vacant_from(&self, start: DevicePtr) -> u64 {
        self.vacant.get(&start).map_or(0, |range| range.end - start)
    }

    /// The lowest address with `len` vacant ones, reserving more if need be.
    pub fn find(&mut self, len: u64) -> Result<DevicePtr> {
        if let Some(range) = self.vacant.iter().find(|range| range.end - range.start >= len) {
            return Ok(range.start);
        }
        let granule = self.device.page_granularity().unwrap_or(1) as u64;
        let mut size = self.step.max(len).next_multiple_of(granule);
        let reservation = loop {
            self.driver_calls += 1;
            match self.device.reserve_addresses((size + granule) as usize) {
                // A process may be limited in its address space too.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > len => {
                    size = (size / 4 / granule * granule).max(len);
                }
                outcome => break outcome?,
            }
        };
        let start = reservation.start();
        self.reservations.insert(start, reservation);
        self.vacant.insert(start..start + size);
        Ok(start)
    }

    pub fn occupy(&mut self, range: Range<DevicePtr>) {
        self.vacant.remove(range);
    }

    pub fn vacate(&mut self, range: Range<DevicePtr>) {
        self.vacant.insert(range);
    }

    pub fn map(&mut self, at: DevicePtr, page: &Page) -> Result<Mapping> {
        let (_, reservation) =
            self.reservations.range(..=at).next_back().expect("addresses come from a reservation");
        // One call maps, and another grants access.
        self.driver_calls += 2;
        reservation.map(at, page)
    }

    pub fn unmap(&mut self, mapping: &mut Mapping) -> Result<()> {
        self.driver_calls += 1;
        mapping.unmap()
    }
}
