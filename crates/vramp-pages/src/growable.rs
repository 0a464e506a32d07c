//! Addresses of one buffer's own, behind which pages are made as it grows.

use std::ops::Range;

use gpu_sys::DevicePtr;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, MAX_PAGE};

use crate::table::{Attempt, PageTable};

impl PageTable {
    /// Reserves at least `len` addresses. Their pages are of [`Class::Whole`], for which a table of pages has no
    /// other use.
    pub fn reserve_growable(&mut self, len: u64) -> gpu_sys::Result<Range<DevicePtr>> {
        let len = len.max(1).next_multiple_of(self.map.granule.unwrap_or(1));
        let range = self.addresses.reserve(&self.device, len, len)?;
        self.map.vacant[Class::Whole].insert(range.clone());
        Ok(range)
    }

    /// Gives those addresses back unless a page is left in them, and says whether it has.
    pub fn forget_growable(&mut self, range: &Range<DevicePtr>) -> bool {
        let is_empty = !self.map.has_any_of(range.clone());
        if is_empty {
            self.map.vacant[Class::Whole].remove(range.clone());
            self.addresses.forget(range.start);
        }
        is_empty
    }

    /// Makes the pages that a part of them lacks, and tells `added` of each run. After a shortage some may be made.
    pub fn back_growable(
        &mut self,
        part: Range<DevicePtr>,
        mut added: impl FnMut(Range<DevicePtr>),
    ) -> Attempt<()> {
        self.release_stranded()?;
        let granule = self.map.granule.unwrap_or(1);
        let part = part.start..part.end.next_multiple_of(granule);
        let vacant = self.map.vacant[Class::Whole].overlapping(&part);
        let gaps = Vec::from_iter(vacant.map(|it| it.start.max(part.start)..it.end.min(part.end)));
        let missing = gaps.iter().map(|it| it.end - it.start).sum();
        if missing > 0 && self.room_for(missing)? < missing {
            return Ok(None);
        }
        for gap in gaps {
            let page_len = MAX_PAGE.next_multiple_of(granule);
            let starts = gap.clone().step_by(page_len as usize);
            let pages = Vec::from_iter(starts.map(|at| at..gap.end.min(at + page_len)));
            let Some(()) = self.add_pages(Class::Whole, &pages)? else { return Ok(None) };
            added(gap);
        }
        Ok(Some(()))
    }
}
