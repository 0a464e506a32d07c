//! Returning idle memory to the driver: on request, and when the pool is dropped.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use gpu_sys::{Deferred, Result};
use vramp_placement::FreeRange;

use super::exchange::Pick;
use super::{Pool, State};
use crate::lock::lock;
use crate::request::Class;
use crate::timeline::FINISHED;

impl Pool {
    /// Returns the number of bytes released.
    pub fn trim(&self) -> Result<u64> {
        let all_finished = self.wait_for_work()?;
        if all_finished && !self.device.poll_deferred() {
            self.device.synchronize()?;
        }
        let mut state = self.state();
        // Freeing a segment would wait, with no bound, for the work that has just outlasted ours.
        if !all_finished && !state.store.has_pages() {
            return Ok(0);
        }
        let before = state.store.reserved();
        state.release_idle()?;
        state.demand = state.allocated();
        tracing::debug!(before, after = state.store.reserved(), "trimmed");
        Ok(before - state.store.reserved())
    }

    /// Says whether the work on all memory freed so far finished in time.
    fn wait_for_work(&self) -> Result<bool> {
        let timelines = {
            let state = self.state();
            for shard in &state.shards {
                shard.state.with(|state| shard.flush_recent(state));
            }
            state.timelines()
        };
        let (start, mut all_finished) = (Instant::now(), true);
        for timeline in timelines {
            all_finished &= timeline.wait(self.config.max_wait.saturating_sub(start.elapsed()))?;
        }
        Ok(all_finished)
    }
}

impl State {
    fn release_idle(&mut self) -> Result<()> {
        self.free_finished_lingering()?;
        self.retire_closed_shards()?;
        for shard in self.shards.clone() {
            self.disown(&shard, Pick::MOVABLE)?;
        }
        self.views.evict_down_to(0)?;
        self.store.release_stranded()?;
        for class in Class::ALL {
            let ranges: Vec<_> = self.unowned[class].free_ranges(0).collect();
            ranges.into_iter().try_for_each(|range| self.release_within(class, range))?;
        }
        Ok(())
    }

    /// Releases the pages or segments that lie wholly in an unowned range.
    fn release_within(&mut self, class: Class, range: FreeRange) -> Result<()> {
        let homes: Vec<_> = self.store.homes_within(range.start..range.end()).collect();
        let (Some(first), Some(last)) = (homes.first(), homes.last()) else { return Ok(()) };
        self.views.unmap_pages(&(first.start..last.end))?;
        let heap = &mut self.unowned[class];
        heap.claim(range.id);
        let block = heap.shrink(range.id, first.start, last.end - first.start, FINISHED);
        heap.detach(block);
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
