//! Returning a private pool's memory to the driver. Every path ends in `Store::release`.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::{Deferred, Result};

use super::Arena;
use super::arena::State;
use crate::pool::{Deadline, unless_held_off};
use crate::timeline::Moment;

/// Releases the idle memory of a pool that has no user, and so deletes one that has no buffer either.
struct HandBack {
    arena: Arc<Arena>,
    number: u64,
}

impl Arena {
    /// Follows each drop of a user or a buffer.
    pub(super) fn hand_back_if_unused(self: &Arc<Self>) {
        let mut state = self.state();
        if state.claims.is_empty() {
            state.hand_backs += 1;
            let hand_back = HandBack { arena: self.clone(), number: state.hand_backs };
            drop(state);
            self.parent.device.defer(hand_back);
        }
    }

    /// Releases what no buffer holds and no user claims, waiting for the work on it until `deadline`.
    pub fn trim(&self, deadline: Deadline) -> Result<()> {
        let (has_pages, work) = {
            let state = self.state();
            if state.releasable().is_empty() && state.space.store.stranded().0 == 0 {
                return Ok(());
            }
            (state.space.store.has_pages(), state.freed_work.clone())
        };
        let is_held_off = self.parent.device.frees_are_held_off();
        let deadline = if is_held_off { Deadline::now() } else { deadline };
        // Where addresses are kept, another pool's graph may have been launched on this one's memory.
        if self.parent.config.keeps_addresses() && !self.parent.wait_for_work(deadline)? {
            return Ok(());
        }
        for Moment { timeline, .. } in work.iter().filter(|it| it.timeline.finished() < it.stamp) {
            timeline.wait(deadline.left())?;
        }
        // Freeing a segment waits for all work on the device, with no bound.
        if has_pages || !is_held_off && self.parent.wait_for_device(deadline)? {
            unless_held_off(self.state().release_idle().map(drop))?;
        }
        Ok(())
    }

    pub fn allocated(&self) -> u64 {
        self.state().allocated.now()
    }

    pub fn reserved(&self) -> u64 {
        self.state().space.store.reserved()
    }
}

impl State {
    /// The pages or segments that are wholly free and unclaimed.
    fn releasable(&self) -> Vec<Range<u64>> {
        let is_claimed = |home: &Range<u64>| self.claims.values().any(|it| it.homes.overlaps(home));
        (self.space.free.iter())
            .flat_map(|(range, _)| self.space.store.homes_within(range.clone()))
            .filter(|home| !is_claimed(home))
            .collect()
    }

    /// Says whether the work on that memory allowed it.
    fn release_idle(&mut self) -> Result<bool> {
        for moment in &self.freed_work {
            if !moment.timeline.poll(moment.stamp)? {
                return Ok(false);
            }
        }
        self.freed_work.clear();
        let homes = self.releasable();
        let space = &mut self.space;
        space.store.release_stranded()?;
        // With no block and no user left, nothing holds a view.
        match self.live.is_empty() && self.claims.is_empty() {
            true => space.views.remove_all()?,
            false => space.views.evict_down_to(0)?,
        }
        for home in homes {
            space.views.unmap_pages(&home)?;
            space.free.remove(home.clone());
            space.store.release_at(home.start)?;
        }
        Ok(true)
    }
}

impl Deferred for HandBack {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let mut state = self.arena.state();
        let store = &state.space.store;
        if self.number != state.hand_backs
            || state.releasable().is_empty() && store.stranded().0 == 0
        {
            return true;
        }
        if after_synchronize {
            state.freed_work.clear();
        }
        (after_synchronize || state.space.store.has_pages()) && state.release_idle() == Ok(true)
    }
}
