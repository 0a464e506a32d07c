//! Returning idle memory to the driver.

use std::ops::Range;

use gpu_sys::sync::Deadline;
use gpu_sys::{ErrorKind, Result};
use rangemap::RangeMap;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, Extent, FreeRange, Heap, IdleRanges, Pick};

use super::exchange::{free_finished_pending, give};
use super::{Pool, State};
use crate::config::Reuse;
use crate::shard::SharedShard;

impl Pool {
    /// Returns the number of bytes released.
    pub(crate) fn trim(&self, deadline: Deadline) -> Result<u64> {
        // Releasing a page stalls nobody, but waiting for a collective's kernels would.
        let is_held_off = self.device.frees_are_held_off();
        if is_held_off && !self.state().pages().has_pages() {
            return Ok(0);
        }
        let deadline = if is_held_off { Deadline::now() } else { deadline };
        if let Some(outside) = self.placer.outside() {
            // The driver returns only memory whose free a real synchronisation has covered.
            if self.wait_for_device(deadline)? {
                unless_held_off(self.device.synchronize())?;
            }
            let (before, _) = outside.pool.reserved()?;
            outside.pool.trim()?;
            return Ok(before.saturating_sub(outside.pool.reserved()?.0) as u64);
        }
        // With hidden waits the wait is for the whole device, and so for other streams' collectives.
        if self.config.hidden_waits && self.device.poll_deferred() && !self.state().has_idle_page()
        {
            self.state().reset_demand();
            return Ok(0);
        }
        // Where addresses are kept, a graph may have been launched on memory whose own work is over.
        if !self.wait_for_work(deadline)? && self.config.keeps_addresses() {
            return Ok(0);
        }
        self.release_deferred(deadline)?;
        // Freeing a segment waits for all work on the device, with no bound.
        let has_segments_to_free = {
            let state = self.state();
            !state.pages().has_pages() && state.idle_bytes() > 0
        };
        if has_segments_to_free && !self.wait_for_device(deadline)? {
            return Ok(0);
        }
        let mut state = self.state();
        let before = state.table.held_bytes();
        if state.pages().has_pages() || has_segments_to_free {
            free_finished_pending(&state.shards)?;
            state.retire_closed_shards()?;
            state.release_leftovers()?;
            unless_held_off(state.table.release_stranded())?;
            state.release_picked(Pick::Movable, |_, _| true)?;
        }
        state.reset_demand();
        tracing::debug!(before, after = state.table.held_bytes(), "trimmed");
        Ok(before - state.table.held_bytes())
    }

    /// Trims every pool of the group, general or for graphs.
    pub(crate) fn trim_group(&self, deadline: Deadline) -> Result<()> {
        let pools = self.group.pools();
        // Graphs that were dropped in flight go first, and a capture allows no wait for the device.
        if !self.config.hidden_waits || !self.device.poll_deferred() {
            pools.iter().try_for_each(|pool| pool.wait_for_work(deadline).map(drop))?;
        }
        pools.iter().try_for_each(|pool| pool.trim(deadline).map(drop))?;
        self.group.members().iter().try_for_each(|pool| pool.trim(deadline))
    }
}

/// What a guard or a capture held off at the last moment stays, for the next trim.
pub fn unless_held_off(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| match error.kind() {
        ErrorKind::HeldOff | ErrorKind::CaptureOpen => Ok(()),
        _ => Err(error),
    })
}

impl State {
    /// Whether a trim would find anything to release, once the work on it has finished.
    fn has_idle_page(&self) -> bool {
        self.pages().has_stranded()
            || self.shards.iter().any(|shard| shard.has_pending())
            || self.bytes_of_idle_pages() > 0
    }

    /// The bytes of the pages that lie wholly in free ranges, whichever streams hold those.
    pub(super) fn bytes_of_idle_pages(&self) -> u64 {
        let mut idle = IdleRanges::default();
        self.for_each_heaps(|heaps| idle.add(heaps));
        idle.pages(self.pages()).iter().map(|range| range.end - range.start).sum()
    }

    /// Shows the pool's own heaps, and each stream's with all its idle blocks.
    pub(super) fn for_each_heaps(&self, mut visit: impl FnMut(&[Heap; 3])) {
        visit(&self.unowned.0);
        self.shards.iter().for_each(|shard| shard.with_flushed(|state| visit(state.heaps.all())));
    }

    fn reset_demand(&mut self) {
        (self.demand, self.tolerated) = (self.allocated(), 0);
    }

    /// Unmaps unused aliases, and tries again the pages that the driver refused to take back.
    pub(super) fn release_leftovers(&mut self) -> Result<()> {
        self.table.evict_aliases(0)?;
        if self.pages().has_pages() { self.table.release_stranded() } else { Ok(()) }
    }

    /// Gathers the finished ranges that `pick` names, and releases those that are then `wanted`.
    pub(super) fn release_picked(
        &mut self,
        pick: Pick<'_>,
        wanted: impl Fn(&Self, &FreeRange) -> bool,
    ) -> Result<()> {
        let (shards, mut owners) = (self.shards.clone(), RangeMap::new());
        let gathered = shards.iter().enumerate().try_for_each(|(index, shard)| {
            self.disown(shard, pick, |range, class| owners.insert(range, (index, class)))
        });
        let released = gathered.and_then(|()| self.release_unowned(&wanted));
        if self.reuse == Reuse::Never {
            self.give_back(&owners, &shards);
        }
        released
    }

    /// Returns what could not be released to the shard and class that it came from.
    fn give_back(&mut self, owners: &RangeMap<u64, (usize, Class)>, shards: &[SharedShard]) {
        for got_for in Class::ALL {
            for extent in self.take_unowned(got_for) {
                let whole = extent.start..extent.start + extent.len;
                let part = |range: &Range<u64>| {
                    let (start, end) = (range.start.max(whole.start), range.end.min(whole.end));
                    Extent { start, len: end - start, ..extent }
                };
                for (range, &(owner, class)) in owners.overlapping(&whole) {
                    give(&shards[owner], class, vec![part(range)]);
                }
                owners.gaps(&whole).for_each(|gap| self.unowned[got_for].attach(part(&gap)));
            }
        }
    }

    pub(super) fn release_unowned(
        &mut self,
        wanted: &impl Fn(&Self, &FreeRange) -> bool,
    ) -> Result<()> {
        if self.table.is_being_copied() {
            return Ok(());
        }
        for class in Class::ALL {
            for range in self.unowned[class].free_ranges(0).collect::<Vec<_>>() {
                if wanted(self, &range) {
                    unless_held_off(self.release_within(class, range))?;
                }
            }
        }
        Ok(())
    }

    /// Releases the pages or segments that lie wholly in an unowned range.
    fn release_within(&mut self, class: Class, range: FreeRange) -> Result<()> {
        let pages: Vec<_> = self.pages().within(range.start..range.end()).collect();
        let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return Ok(()) };
        let block = self.unowned[class].carve(&range, first.start..last.end);
        self.unowned[class].detach(block.id);
        self.table.release_each(pages)
    }
}
