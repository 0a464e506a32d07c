//! Returning a table's pages to the driver while it keeps their addresses, and getting new ones there.
//!
//! Either direction can stop at any page. Both then go on from whatever state each page is in.

use std::ops::Range;

use gpu_sys::{DevicePtr, Result};
use vramp_placement::Location;

use crate::page::{Memory, Source};
use crate::table::{Attempt, Change, PageTable, unless_short};

impl PageTable {
    /// Unmaps each device page everywhere and returns it, also after a failure. No work may use any.
    /// Host pages take none of the device's memory, and stay as they are.
    pub fn sleep(&mut self) -> Result<()> {
        let pages = Vec::from_iter(self.map.within_at(0..u64::MAX, Location::Device));
        let slept = pages.into_iter().map(|page| self.sleep_page(page)).fold(Ok(()), Result::and);
        slept.and(self.release_stranded())
    }

    /// Whether copies for a sleep or a wake may be running on it. Its pool must release no page meanwhile.
    pub fn is_being_copied(&self) -> bool {
        self.copiers > 0
    }

    /// Notes that such copies begin.
    pub fn begin_copies(&mut self) {
        self.copiers += 1;
    }

    /// Notes that they have finished.
    pub fn end_copies(&mut self) {
        self.copiers -= 1;
    }

    /// How many bytes the limit and the device have for waking pages.
    pub fn room_to_wake(&self) -> Result<u64> {
        let free = self.device.memory_info()?.free as u64;
        Ok(self.budget.left().min(free.saturating_sub(self.headroom())))
    }

    /// Its pages in runs of adjacent ones, each of which ends once it has `step` bytes.
    pub fn runs(&self, step: u64) -> Vec<Range<DevicePtr>> {
        let mut runs = Vec::from_iter(self.map.within(0..u64::MAX));
        runs.dedup_by(|page, run| {
            let joins = run.end == page.start && run.end - run.start < step;
            run.end = if joins { page.end } else { run.end };
            joins
        });
        runs
    }

    /// Puts memory behind the primary addresses of one of those runs. Its contents are unspecified.
    pub fn wake_run(&mut self, run: Range<DevicePtr>) -> Attempt<()> {
        let mut unmapped = Vec::new();
        for page in Vec::from_iter(self.map.within(run)) {
            if self.wake_page(&page)?.is_none() {
                return Ok(None);
            }
            if let Source::Created { primary: None, .. } = self.memory(page.start).source {
                unmapped.push((page.start, page));
            }
        }
        self.map_again(unmapped)
    }

    /// Maps each page that has memory wherever its mapping is missing, in aliases too.
    pub fn map_missing(&mut self) -> Attempt<()> {
        let source = |page: &Range<DevicePtr>| &self.map.around(page.start).data.source;
        let lacks_primary = |it: &_| matches!(source(it), Source::Created { primary: None, .. });
        let primaries = self.map.within(0..u64::MAX).filter(lacks_primary).map(|it| (it.start, it));
        let mut in_aliases = self.alias_places(|is_mapped| !is_mapped);
        in_aliases.retain(|(_, page)| matches!(source(page), Source::Created { .. }));
        self.map_again(primaries.chain(in_aliases).collect())
    }

    /// Each address at which an alias shows a page, with that page's primary addresses. It is sorted.
    pub fn aliased_pages(&self) -> Vec<(DevicePtr, Range<DevicePtr>)> {
        self.alias_places(|_| true)
    }

    fn alias_places(&self, chosen: impl Fn(bool) -> bool) -> Vec<(DevicePtr, Range<DevicePtr>)> {
        let mut places = Vec::new();
        for page in self.map.within(0..u64::MAX) {
            let aliases = self.map.around(page.start).data.aliases.iter();
            let aliases = aliases.filter(|it| chosen(it.mapping.is_some()));
            places.extend(aliases.map(|it| (it.at, page.clone())));
        }
        places.sort_unstable_by_key(|&(at, _)| at);
        places
    }

    fn sleep_page(&mut self, range: Range<DevicePtr>) -> Result<()> {
        if self.memory(range.start).is_asleep() {
            return Ok(());
        }
        (self.listener)(Change::FallingAsleep, self.map.around(range.start));
        for alias in self.map.get_mut(range.start).into_iter().flat_map(|it| &mut it.data.aliases) {
            self.addresses.unmap(&mut alias.mapping)?;
        }
        self.give_back(range.start)?;
        let memory = self.memory(range.start);
        (memory.source, memory.charge) = (Source::Asleep, None);
        self.sleeping_bytes += range.end - range.start;
        (self.listener)(Change::Slept, self.map.around(range.start));
        Ok(())
    }

    fn wake_page(&mut self, range: &Range<DevicePtr>) -> Attempt<()> {
        if !self.memory(range.start).is_asleep() {
            return Ok(Some(()));
        }
        let Some(charge) = self.budget.charge(range.end - range.start) else { return Ok(None) };
        let Some(page) = unless_short(self.create_page(range, Location::Device))? else {
            return Ok(None);
        };
        let memory = self.memory(range.start);
        (memory.source, memory.charge) = (Source::Created { page, primary: None }, Some(charge));
        self.sleeping_bytes -= range.end - range.start;
        self.map.peak_reserved = self.map.peak_reserved.max(self.held_bytes());
        (self.listener)(Change::Woke, self.map.around(range.start));
        Ok(Some(()))
    }

    /// Maps each page at the address beside it, which is its primary one or lies in an alias.
    fn map_again(&mut self, places: Vec<(DevicePtr, Range<DevicePtr>)>) -> Attempt<()> {
        for run in places.chunk_by(|(at, page), (next, _)| at + (page.end - page.start) == *next) {
            let handles = run.iter().map(|(_, page)| self.map.around(page.start).data.handle());
            let mapped = self.addresses.map(run[0].0, &Vec::from_iter(handles));
            let Some(mappings) = unless_short(mapped)? else { return Ok(None) };
            for ((at, page), mapping) in run.iter().zip(mappings) {
                let Memory { source, aliases, .. } = self.memory(page.start);
                match (aliases.iter_mut().find(|it| it.at == *at), source) {
                    (Some(alias), _) => alias.mapping = Some(mapping),
                    (None, Source::Created { primary, .. }) => *primary = Some(mapping),
                    (None, _) => unreachable!("the page has just been mapped"),
                }
            }
        }
        Ok(Some(()))
    }

    fn memory(&mut self, start: DevicePtr) -> &mut Memory {
        &mut self.map.get_mut(start).expect("the table lists the page").data
    }
}
