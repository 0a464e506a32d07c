//! Moving spilled memory to the device, at a point where the program uses none of it.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::{Device, DevicePtr, Stream};
use rangemap::RangeSet;
use rustc_hash::FxHashSet;
use vramp_pages::PageTable;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, Location};

use crate::error::{ErrorKind, Result};
use crate::pool::trim::HostPages;
use crate::pool::{Pool, State, TableRef};

impl Pool {
    /// Moves the group's host pages as far as there is room, and returns their bytes.
    ///
    /// # Safety
    /// As for [`DeviceCache::unspill`](crate::DeviceCache::unspill).
    pub(crate) unsafe fn unspill(&self, moves_cold: bool) -> Result<u64> {
        if self.group.spill.is_none() {
            return Ok(0);
        }
        let pools = Vec::from_iter(self.group.pools().into_iter().filter(|it| !it.is_asleep()));
        let tables = Vec::from_iter(pools.iter().flat_map(Pool::tables));
        // An earlier call may have failed half-way.
        map_missing(&self.device, &tables)?;
        if tables.iter().all(|it| it.with(|table| table.map().spilled() == 0)) {
            return Ok(0);
        }
        self.device.synchronize()?;
        self.group.poll_deferred_frees();
        self.trim_group(self.deadline(), HostPages::Release)?;

        let only_cold = RangeSet::from_iter(pools.iter().flat_map(Pool::pages_of_cold_blocks));
        let mut pages = Vec::new();
        for table in &tables {
            let on_host =
                table.with(|it| Vec::from_iter(it.map().within_at(0..u64::MAX, Location::Host)));
            pages.extend(on_host.into_iter().map(|page| (only_cold.overlaps(&page), table, page)));
        }
        pages.retain(|&(is_cold, ..)| moves_cold || !is_cold);
        pages.sort_by_key(|&(is_cold, ..)| is_cold);

        let (stream, mut moved) = (self.device.new_stream()?, 0);
        let outcome = pages.into_iter().try_for_each(|(_, table, page)| {
            // SAFETY: passed on to the caller.
            table.with(|it| unsafe { move_page(it, page, &stream) }).map(|bytes| moved += bytes)
        });
        map_missing(&self.device, &tables)?;
        Ok(outcome.map(|()| moved)?)
    }

    /// Its host pages that hold no block but cold ones.
    fn pages_of_cold_blocks(self: &Arc<Self>) -> Vec<Range<DevicePtr>> {
        let (state, mut hot) = (self.state(), RangeSet::new());
        for shard in state.shards.iter() {
            shard.state.with(|it| {
                let cold = it.described.values().filter(|block| block.is_cold);
                let cold: FxHashSet<_> = cold.flat_map(|block| &block.spilled).collect();
                let blocks = it.heaps[Class::Spilled].blocks();
                hot.extend(blocks.filter(|(id, _)| !cold.contains(id)).map(|(_, range)| range));
            });
        }
        state
            .pages()
            .within_at(0..u64::MAX, Location::Host)
            .filter(|it| !hot.overlaps(it))
            .collect()
    }
}

impl State {
    /// Passes pages that have moved to the device, and are idle now, to the heaps of large blocks. A page
    /// could not change heaps while it held a block.
    pub(in crate::pool) fn adopt_moved_pages(&mut self) {
        if !self.pages().has_moved_pages() {
            return;
        }
        let map = self.table.map_mut();
        let [_, large, _, spilled] = &mut self.unowned.0;
        map.adopt_moved_pages(spilled).into_iter().for_each(|extent| large.attach(extent));
        for shard in self.shards.iter() {
            shard.state.with(|state| {
                for extent in map.adopt_moved_pages(&mut state.heaps[Class::Spilled]) {
                    state.heaps[Class::Large].attach(extent);
                    shard.mark_dirty(state);
                }
            });
        }
    }
}

/// Returns the bytes that have moved, which are none if the device has no room for the page.
///
/// # Safety
/// No other work may use the page.
unsafe fn move_page(
    table: &mut PageTable,
    page: Range<DevicePtr>,
    stream: &Stream,
) -> gpu_sys::Result<u64> {
    // Another thread may have freed its blocks and trimmed.
    if table.map().within_at(page.clone(), Location::Host).next().as_ref() != Some(&page) {
        return Ok(0);
    }
    let (from, len) = (page.start, page.end - page.start);
    let copy = |to| {
        // SAFETY: both are mapped until the stream has finished, and nothing else uses either.
        unsafe { stream.copy(to, from, len as usize) }?;
        stream.finish_unordered()
    };
    Ok(table.move_to_device(page, copy)?.map_or(0, |()| len))
}

/// It tries twice, since the blocks in a page that stays unmapped cannot be used.
fn map_missing(device: &Device, tables: &[TableRef]) -> Result<()> {
    let attempt = || {
        // Among the deferred releases may be a half-made mapping at one of the addresses.
        device.poll_deferred();
        tables.iter().filter(|it| it.with(PageTable::map_missing) != Ok(Some(()))).count() == 0
    };
    if attempt() || attempt() { Ok(()) } else { Err(ErrorKind::Unmapped.into()) }
}
