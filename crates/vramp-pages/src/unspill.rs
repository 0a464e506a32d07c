//! Replacing host pages by device pages at the same addresses.
//!
//! A mapping cannot be replaced in one step, so no work may use such a page meanwhile.

use std::ops::Range;

use gpu_sys::{DevicePtr, Result};
use vramp_placement::Location;
use vramp_placement::policy::Backing;

use crate::page::Source;
use crate::table::{Attempt, Change, PageTable, unless_short};

impl PageTable {
    /// Moves the host page at `range` to the device. `copy` is given the new address, and must have
    /// copied the page's bytes there when it returns.
    ///
    /// Whatever the outcome, the page may be left unmapped, for [`map_missing`](Self::map_missing).
    pub fn move_to_device(
        &mut self,
        range: Range<DevicePtr>,
        copy: impl FnOnce(DevicePtr) -> Result<()>,
    ) -> Attempt<()> {
        let len = range.end - range.start;
        let has_room = self.room_for(len)? >= len;
        let Some(charge) = self.budget.charge(len).filter(|_| has_room) else { return Ok(None) };
        let Some(page) = unless_short(self.create_page(&range, Location::Device))? else {
            return Ok(None);
        };
        let Some(at) = self.take_alias_addresses(len)? else { return Ok(None) };
        // After a failure these addresses are not used again, since a mapping may be left there.
        let Some(mut mappings) = unless_short(self.addresses.map(at, &[&page]))? else {
            return Ok(None);
        };
        copy(at)?;
        self.addresses.unmap(&mut mappings.pop())?;
        self.vacant_for_aliases.insert(at..at + len);

        let memory = &mut self.map.get_mut(range.start).expect("the table lists the page").data;
        let Source::Created { primary, .. } = &mut memory.source else {
            unreachable!("host pages are mapped, and never sleep")
        };
        let mappings = memory.aliases.iter_mut().map(|it| &mut it.mapping).chain([primary]);
        mappings.into_iter().try_for_each(|mapping| self.addresses.unmap(mapping))?;
        (memory.source, memory.charge) = (Source::Created { page, primary: None }, Some(charge));
        self.addresses.driver_calls += 1;
        self.map.move_to_device(range.start);
        (self.listener)(Change::Moved, self.map.around(range.start));
        Ok(Some(()))
    }
}
