//! Pages at addresses that the caller chooses.

use std::ops::Range;

use gpu_sys::{DevicePtr, Error};
use rangemap::RangeSet;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, Extent, MAX_PAGE};

use crate::table::{Attempt, PageTable};

/// Addresses to reserve, and the parts of them to put memory behind.
#[derive(Clone, Debug)]
pub struct FixedRange {
    /// The addresses.
    pub reservation: Range<DevicePtr>,
    /// The parts. They are widened to the driver's unit of mapping.
    pub mapped: Vec<Range<DevicePtr>>,
    /// Whether they are for blocks of up to 1 MiB.
    pub is_for_small_blocks: bool,
}

impl FixedRange {
    /// The blocks that it is for.
    pub fn class(&self) -> Class {
        if self.is_for_small_blocks { Class::Small } else { Class::Large }
    }
}

impl PageTable {
    /// Reserves those addresses and makes pages behind the parts, or does nothing at all. The caller
    /// puts the result in a heap.
    pub fn add_fixed(&mut self, fixed: &FixedRange) -> Attempt<Vec<Extent>> {
        let granule = self
            .map()
            .granule
            .ok_or_else(|| Error::invalid_argument("only pages can have fixed addresses"))?;
        // As in every reservation, the last granule stays empty.
        let usable = fixed.reservation.start..fixed.reservation.end.saturating_sub(granule);
        let mut parts = RangeSet::new();
        for part in fixed.mapped.iter().filter(|part| !part.is_empty()) {
            if part.start < usable.start || part.end > usable.end {
                return Err(Error::invalid_argument(
                    "a part lies outside the reservation, or at its very end",
                ));
            }
            parts.insert(part.start / granule * granule..part.end.next_multiple_of(granule));
        }
        if parts.iter().map(|part| part.end - part.start).sum::<u64>() > self.room()? {
            return Ok(None);
        }
        self.addresses.reserve_at(&self.device, fixed.reservation.clone())?;
        let page_len =
            if fixed.is_for_small_blocks { granule } else { MAX_PAGE.next_multiple_of(granule) };
        for part in parts.iter() {
            let starts = part.clone().step_by(page_len as usize);
            let pages = Vec::from_iter(starts.map(|at| at..part.end.min(at + page_len)));
            let outcome = self.add_pages(fixed.class(), &pages);
            if outcome != Ok(Some(())) {
                self.release_each(self.map().within(usable.clone()).collect())?;
                self.map_mut().vacant[fixed.class()].remove(usable);
                self.addresses.forget(fixed.reservation.start);
                return outcome.map(|_| None);
            }
        }
        let extent = |it: Range<u64>| Extent {
            start: it.start,
            len: it.end - it.start,
            stamp: 0,
            region: 0,
        };
        Ok(Some(parts.into_iter().map(extent).collect()))
    }
}
