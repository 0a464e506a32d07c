//! Returning idle memory to the driver.

use std::ops::Range;

use gpu_sys::sync::Deadline;
use gpu_sys::{ErrorKind, Result};
use rangemap::RangeMap;
use vramp_placement::policy::Backing;
use vramp_placement::{ByClass, Class, Extent, FreeRange, Heap, IdleRanges, Location, Pick};

use super::exchange::{free_finished_pending, give};
use super::{Pool, State};
use crate::config::Reuse;
use crate::shard::{SharedShard, Visitor};

/// What a trim does with idle host pages. They are slow to make, and give the device no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HostPages {
    Keep,
    Release,
}

impl Pool {
    /// Returns the number of the device's bytes released.
    pub(crate) fn trim(&self, deadline: Deadline, host: HostPages) -> Result<u64> {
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
        if self.config.hidden_waits
            && self.device.poll_deferred()
            && !self.state().has_idle_page(host)
        {
            self.state().reset_demand();
            return Ok(0);
        }
        // Where addresses are kept, a graph may have been launched on memory whose own work is over.
        let has_waited = self.wait_for_dirty(Visitor::Trim, deadline)?;
        if !has_waited && self.config.keeps_addresses() {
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
        let shards = Vec::from_iter(state.shards.dirty_for(Visitor::Trim).drain());
        let can_release = state.pages().has_pages() || has_segments_to_free;
        let released = if can_release { state.release_idle_pages(&shards, host) } else { Ok(()) };
        for shard in shards {
            // One that has no user stays dirty until a trim or a miss has retired it. After a wait
            // that ran out, its aliases may still be in use.
            shard.end_visit(Visitor::Trim, |it| {
                it.may_have_idle_page() || it.lease.is_none() || !has_waited
            });
        }
        released?;
        state.review.is_barred &= state.pages().spilled() > 0;
        state.reset_demand();
        let live = state.demand;
        state.table.map_mut().note_trim(live);
        tracing::debug!(before, after = state.table.held_bytes(), "trimmed");
        Ok(before - state.table.held_bytes())
    }

    pub(crate) fn releasable_bytes(&self) -> u64 {
        match self.placer.outside() {
            Some(_) => {
                let stats = self.stats();
                stats.reserved_bytes.saturating_sub(stats.allocated_bytes) as u64
            }
            None => self.state().bytes_of_idle_pages(Location::Device),
        }
    }

    /// Trims every pool of the group, general or for graphs.
    pub(crate) fn trim_group(&self, deadline: Deadline, host: HostPages) -> Result<()> {
        let pools = self.group.pools();
        // Graphs that were dropped in flight go first, and a capture allows no wait for the device.
        if !self.config.hidden_waits || !self.device.poll_deferred() {
            pools.iter().try_for_each(|pool| pool.wait_for_work(deadline).map(drop))?;
        }
        pools.iter().try_for_each(|pool| pool.trim(deadline, host).map(drop))?;
        pools.iter().try_for_each(|pool| pool.trim_members(deadline))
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
    /// Releases the finished pages or segments that lie in `shards` and in the pool's own heaps.
    fn release_idle_pages(&mut self, shards: &[SharedShard], host: HostPages) -> Result<()> {
        free_finished_pending(shards)?;
        if shards.iter().any(|shard| shard.timeline.is_closed()) {
            self.retire_closed_shards()?;
        }
        self.release_leftovers()?;
        unless_held_off(self.table.release_stranded())?;
        self.release_picked(shards, Pick::Movable, host, |_, _| true)
    }

    /// Whether a trim would find anything to release, once the work on it has finished.
    fn has_idle_page(&self, host: HostPages) -> bool {
        self.pages().has_stranded()
            || self.shards.iter().any(|shard| shard.has_pending())
            || self.bytes_of_idle_pages(Location::Device) > 0
            || host == HostPages::Release && self.has_idle_host_page()
    }

    pub(super) fn has_idle_host_page(&self) -> bool {
        self.pages().spilled() > 0 && self.bytes_of_idle_pages(Location::Host) > 0
    }

    /// The bytes of the pages that lie wholly in free ranges, whichever streams hold those.
    pub(super) fn bytes_of_idle_pages(&self, location: Location) -> u64 {
        let mut idle = IdleRanges::default();
        self.for_each_heaps(|heaps| idle.add(heaps));
        idle.bytes_at(self.pages(), location)
    }

    /// Shows the pool's own heaps, and those of each stream that has idle blocks, with all of them.
    pub(super) fn for_each_heaps(&self, mut visit: impl FnMut(&ByClass<Heap>)) {
        visit(&self.unowned);
        for shard in self.shards.with_freed_memory() {
            shard.with_flushed(|state| visit(state.heaps.all()));
        }
    }

    fn reset_demand(&mut self) {
        (self.demand, self.tolerated) = (self.allocated_on_device(), 0);
        self.sweeps.most_reserved = self.pages().reserved();
    }

    /// Unmaps unused aliases, and tries again the pages that the driver refused to take back.
    pub(super) fn release_leftovers(&mut self) -> Result<()> {
        self.table.evict_aliases(0)?;
        if self.pages().has_pages() { self.table.release_stranded() } else { Ok(()) }
    }

    /// Gathers the finished ranges of `shards` that `pick` names, and releases those that are then `wanted`.
    pub(super) fn release_picked(
        &mut self,
        shards: &[SharedShard],
        pick: Pick<'_>,
        host: HostPages,
        wanted: impl Fn(&Self, &FreeRange) -> bool,
    ) -> Result<()> {
        let mut owners = RangeMap::new();
        let gathered = shards.iter().enumerate().try_for_each(|(index, shard)| {
            self.disown(shard, pick, |range, class| owners.insert(range, (index, class)))
        });
        let released = gathered.and_then(|()| self.release_unowned(host, &wanted));
        if self.reuse == Reuse::Never {
            self.give_back(&owners, shards);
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
        host: HostPages,
        wanted: &impl Fn(&Self, &FreeRange) -> bool,
    ) -> Result<()> {
        if self.table.is_being_copied() {
            return Ok(());
        }
        for class in Class::ALL {
            for range in self.unowned[class].free_ranges(0).collect::<Vec<_>>() {
                if wanted(self, &range) {
                    unless_held_off(self.release_within(class, range, host))?;
                }
            }
        }
        Ok(())
    }

    fn release_within(&mut self, class: Class, range: FreeRange, host: HostPages) -> Result<()> {
        let block = self.unowned[class].carve(&range, range.start..range.end());
        let extent = self.unowned[class].detach(block.id);
        let (rest, released) = self.release_pages_of(extent, host);
        rest.into_iter().for_each(|part| self.unowned[class].attach(part));
        released
    }

    /// Releases the pages or segments that lie wholly in a finished range which is in no heap. Returns
    /// what is left of the range, also after a failure.
    pub(super) fn release_pages_of(
        &mut self,
        extent: Extent,
        host: HostPages,
    ) -> (Vec<Extent>, Result<()>) {
        let range = extent.start..extent.start + extent.len;
        let pages: Vec<_> = match host {
            HostPages::Keep => self.pages().within_at(range, Location::Device).collect(),
            HostPages::Release => self.pages().within(range).collect(),
        };
        (extent.without(&pages), self.table.release_each(pages))
    }
}
