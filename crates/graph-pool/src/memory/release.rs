//! Returning a graph pool's memory to the driver.
//!
//! Every path ends in `PageTable::release`, which lowers the pool's count of outstanding driver
//! allocations beside each free. The pool is deleted once that count and its users are both zero.

use std::ops::Range;
use std::sync::Arc;

use device_cache::graphs::internal::unless_held_off;
use gpu_sys::lock::{MutexGuard, rank};
use gpu_sys::sync::Deadline;
use gpu_sys::{Deferred, Result};
use vramp_placement::policy::Backing;

use super::{Arena, State};

/// Releases the idle memory of a pool that has no user, and so deletes one that has no buffer either.
struct DeferredRelease {
    arena: Arc<Arena>,
    number: u64,
}

impl Arena {
    /// Follows each drop of a user or a buffer.
    pub(super) fn release_if_unused(self: &Arc<Self>) {
        let mut state = self.state();
        if state.users.is_empty() {
            state.release_number += 1;
            let release = DeferredRelease { arena: self.clone(), number: state.release_number };
            drop(state);
            self.membership.parent.device.defer(release);
        }
    }

    /// Releases what no buffer holds and no user reserves, waiting for the work on it until `deadline`.
    pub(super) fn wait_and_release(&self, deadline: Deadline) -> Result<()> {
        let (has_pages, work) = {
            let mut state = self.state();
            if !state.has_anything_to_release() {
                state.is_untrimmed = false;
                self.membership.untrimmed().remove(self.membership.id);
                return Ok(());
            }
            (state.table.map().has_pages(), state.freed_work.clone())
        };
        let parent = &self.membership.parent;
        let is_held_off = parent.device.frees_are_held_off();
        let deadline = if is_held_off { Deadline::now() } else { deadline };
        // Where addresses are kept, another pool's graph may have been launched on this one's memory.
        if parent.keeps_addresses() && !parent.wait_for_work(deadline)? {
            return Ok(());
        }
        for point in work.iter().filter(|point| !point.is_known_done()) {
            point.timeline.wait(point.stamp, deadline.left())?;
        }
        // Freeing a segment waits for all work on the device, with no bound.
        if has_pages || !is_held_off && parent.wait_for_device(deadline)? {
            unless_held_off(self.release_idle(self.state()).map(drop))?;
        }
        Ok(())
    }

    /// Releases the pool's idle memory, and says whether the work on it allowed that. Its source, if it
    /// has one, is called after the lock is given up.
    fn release_idle(&self, mut state: MutexGuard<'_, rank::GraphPool, State>) -> Result<bool> {
        let before = state.table.held_bytes();
        let (outcome, returns) = (state.release_idle(), state.table.take_returns());
        self.membership.count_released(before - state.table.held_bytes());
        drop(state);
        returns.into_iter().try_for_each(|mut segment| segment.free()).and(outcome)
    }
}

impl State {
    /// The pages or segments that are wholly free, and that no user reserves.
    fn releasable(&self) -> impl Iterator<Item = Range<u64>> {
        let is_reserved = |page: &Range<u64>| {
            self.users.values().any(|it| it.keeps_all || it.ranges.overlaps(page))
        };
        self.space
            .holes()
            .flat_map(|hole| self.table.map().within(hole))
            .filter(move |it| !is_reserved(it))
    }

    pub(super) fn has_anything_to_release(&self) -> bool {
        self.table.map().has_stranded() || self.releasable().next().is_some()
    }

    /// Says whether the work on that memory allowed it.
    fn release_idle(&mut self) -> Result<bool> {
        if self.table.is_being_copied() {
            return Ok(false);
        }
        for point in &self.freed_work {
            if !point.is_done()? {
                return Ok(false);
            }
        }
        self.freed_work.clear();
        self.table.release_stranded()?;
        // With no block and no user left, nothing holds an alias.
        match self.live.is_empty() && self.users.is_empty() {
            true => self.table.remove_aliases()?,
            false => self.table.evict_aliases(0)?,
        }
        for page in Vec::from_iter(self.releasable()) {
            self.space.detach(page.clone());
            self.table.release(page.start)?;
        }
        Ok(true)
    }
}

impl Deferred for DeferredRelease {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let mut state = self.arena.state();
        if self.number != state.release_number || !state.has_anything_to_release() {
            return true;
        }
        if after_synchronize {
            state.freed_work.clear();
        }
        (after_synchronize || state.table.map().has_pages())
            && self.arena.release_idle(state) == Ok(true)
    }

    fn needs_synchronize(&self) -> bool {
        !self.arena.state().table.map().has_pages()
    }
}
