//! Returning idle memory to the driver: on request, and when the pool is dropped.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_sys::{Deferred, ErrorKind, Result};
use rangemap::RangeMap;
use vramp_placement::{Extent, FreeRange};

use super::exchange::{Pick, give};
use super::{Patience, Pool, State};
use crate::Reuse;
use crate::lock::lock;
use crate::request::Class;
use crate::shard::Shard;
use crate::timeline::Timeline;

/// When waiting must end.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn now() -> Self {
        Self { start: Instant::now(), allowed: Duration::ZERO }
    }

    pub fn left(self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }
}

impl Pool {
    /// The deadline of a request that is short of memory.
    pub fn deadline_for(&self, patience: Patience) -> Deadline {
        // One bound covers all waits. A collective's kernels may be waiting for this very thread.
        let deadline = if patience == Patience::None { Deadline::now() } else { self.deadline() };
        if self.device.frees_are_allowed_within(deadline.left()) {
            deadline
        } else {
            Deadline::now()
        }
    }

    pub fn deadline(&self) -> Deadline {
        Deadline { start: Instant::now(), allowed: self.config.max_wait }
    }

    /// Returns the number of bytes released.
    pub fn trim(&self, deadline: Deadline) -> Result<u64> {
        // Releasing a page stalls nobody, but waiting for a collective's kernels would.
        let is_held_off = self.device.frees_are_held_off();
        if is_held_off && !self.state().store.has_pages() {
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
        self.wait_for_work(deadline)?;
        self.release_deferred(deadline)?;
        // Freeing a segment waits for all work on the device, with no bound.
        let has_segments_to_free = {
            let state = self.state();
            !state.store.has_pages() && state.idle_bytes() > 0
        };
        if has_segments_to_free && !self.wait_for_device(deadline)? {
            return Ok(0);
        }
        let mut state = self.state();
        let before = state.store.reserved();
        if state.store.has_pages() || has_segments_to_free {
            state.free_finished_lingering()?;
            state.retire_closed_shards()?;
            state.release_leftovers()?;
            unless_held_off(state.store.release_stranded())?;
            state.release_picked(Pick::MOVABLE, |_, _| true)?;
        }
        (state.demand, state.tolerated) = (state.allocated(), 0);
        tracing::debug!(before, after = state.store.reserved(), "trimmed");
        Ok(before - state.store.reserved())
    }

    /// Waits for the work on all memory freed so far.
    pub(super) fn wait_for_work(&self, deadline: Deadline) -> Result<()> {
        let timelines = self.timelines_of_freed_memory();
        timelines.iter().try_for_each(|timeline| timeline.wait(deadline.left()).map(drop))
    }

    /// Records an event behind all memory freed so far. After a failure that memory stays busy.
    pub fn mark_freed_memory(&self) {
        self.timelines_of_freed_memory().iter().for_each(|it| drop(it.poll(it.now())));
    }

    /// Trims every pool of the family, general or private.
    pub fn trim_family(&self, deadline: Deadline) -> Result<()> {
        let pools = self.family.pools();
        // Graphs that were dropped in flight go first, and a capture allows no wait for the device.
        pools.iter().try_for_each(|pool| pool.wait_for_work(deadline))?;
        pools.iter().try_for_each(|pool| pool.trim(deadline).map(drop))?;
        self.family.private_pools().iter().try_for_each(|pool| pool.trim(deadline))
    }

    fn timelines_of_freed_memory(&self) -> Vec<Arc<Timeline>> {
        let state = self.state();
        for shard in &state.shards {
            shard.state.with(|state| shard.flush_recent(state));
        }
        state.timelines()
    }

    /// Releases what dropped caches and others have left on the device.
    pub fn release_deferred(&self, deadline: Deadline) -> Result<()> {
        if !self.device.poll_deferred() && !self.device.frees_are_held_off() {
            self.wait_for_device(deadline)?;
        }
        Ok(())
    }

    /// Says whether the device was seen idle in time.
    pub fn wait_for_device(&self, deadline: Deadline) -> Result<bool> {
        match deadline.left() {
            // An old driver can only wait without a bound.
            Duration::ZERO => self.device.is_idle(),
            left => self.device.synchronize_timeout(left),
        }
    }
}

/// What a guard or a capture held off at the last moment stays, for the next trim.
pub(crate) fn unless_held_off(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| match error.kind() {
        ErrorKind::HeldOff | ErrorKind::CaptureOpen => Ok(()),
        _ => Err(error),
    })
}

impl State {
    /// Unmaps quiet views, and tries again the pages that the driver refused to take back.
    pub(super) fn release_leftovers(&mut self) -> Result<()> {
        self.views.evict_down_to(0)?;
        if self.store.has_pages() { self.store.release_stranded() } else { Ok(()) }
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
    fn give_back(&mut self, owners: &RangeMap<u64, (usize, Class)>, shards: &[Arc<Shard>]) {
        for home in Class::ALL {
            for extent in self.take_unowned(home) {
                let whole = extent.start..extent.start + extent.len;
                let part = |range: &Range<u64>| {
                    let (start, end) = (range.start.max(whole.start), range.end.min(whole.end));
                    Extent { start, len: end - start, ..extent }
                };
                for (range, &(owner, class)) in owners.overlapping(&whole) {
                    give(&shards[owner], class, vec![part(range)]);
                }
                owners.gaps(&whole).for_each(|gap| self.unowned[home].attach(part(&gap)));
            }
        }
    }

    fn release_unowned(&mut self, wanted: &impl Fn(&Self, &FreeRange) -> bool) -> Result<()> {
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
        let homes: Vec<_> = self.store.homes_within(range.start..range.end()).collect();
        let (Some(first), Some(last)) = (homes.first(), homes.last()) else { return Ok(()) };
        self.views.unmap_pages(&(first.start..last.end))?;
        let block = self.unowned[class].carve(&range, first.start..last.end);
        self.unowned[class].detach(block.id);
        homes.iter().map(|home| self.store.release_at(home.start)).fold(Ok(()), Result::and)
    }
}

/// What is left of a pool that has no user.
struct Remains(Arc<Mutex<State>>);

impl Deferred for Remains {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        let mut state = lock(&self.0);
        let needs_no_wait = || {
            state.store.outstanding() == 0
                || state.store.has_pages()
                    && state.timelines().iter().all(|it| it.poll(it.now()).unwrap_or(false))
        };
        (after_synchronize || needs_no_wait())
            && state.views.remove_all().and_then(|()| state.store.release_all()).is_ok()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.device.defer(Remains(self.state.clone()));
    }
}
