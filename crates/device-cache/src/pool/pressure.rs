//! What is tried before a request is refused, the least disruptive first.

use std::cell::Cell;

use super::trim::Deadline;
use super::{Effort, Miss, Patience, Pool};
use crate::backing::Attempt;
use crate::holding::Holding;
use crate::request::Class;
use crate::{ErrorKind, OutOfMemory, Result, Reuse};

/// Other threads may free and merge ranges while they are being ordered, or take what was gathered.
const GPU_WAIT_ROUNDS: usize = 3;
/// Other threads can make it look as if the callback kept making room.
const MAX_CALLBACKS: usize = 1024;

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

struct LeaveCallback;

impl Drop for LeaveCallback {
    fn drop(&mut self) {
        IN_CALLBACK.set(false);
    }
}

impl Pool {
    pub(super) fn alloc_under_pressure(&self, miss: &Miss<'_>) -> Result<Holding> {
        let (mut last_live, mut callbacks) = (None, 0);
        loop {
            if let Some(holding) = self.reclaim(miss)? {
                return Ok(holding);
            }
            if callbacks == 0
                && self.drop_idle_scratch()
                && let Some(holding) = self.reclaim(miss)?
            {
                return Ok(holding);
            }
            let report = self.describe_shortage(miss);
            let live: u64 = self.family.pools().iter().map(|pool| pool.state().allocated()).sum();
            let has_changed =
                last_live.replace((live, report.device_free)) != Some((live, report.device_free));
            if !(has_changed && callbacks < MAX_CALLBACKS && self.ask_callback(miss, &report)) {
                self.state().refusals += 1;
                tracing::debug!(%report);
                return Err(ErrorKind::OutOfMemory(report).into());
            }
            callbacks += 1;
        }
    }

    /// Says whether there was any.
    fn drop_idle_scratch(&self) -> bool {
        let shards = self.state().shards.clone();
        let handles =
            shards.iter().filter_map(|shard| shard.state.with(|state| state.handle.upgrade()));
        handles.filter(|handle| handle.release_scratch()).count() > 0
    }

    fn reclaim(&self, miss: &Miss<'_>) -> Attempt<Holding> {
        let attempt = || self.attempt(&mut self.state(), miss);
        if self.state().is_beyond_limit(miss) {
            return Ok(None);
        }
        if let Some(holding) = attempt()? {
            return Ok(Some(holding));
        }
        // One bound covers all waits. A collective's kernels may be waiting for this very thread.
        let mut deadline =
            if miss.patience == Patience::None { Deadline::now() } else { self.deadline() };
        if !self.device.frees_are_allowed_within(deadline.left()) {
            deadline = Deadline::now();
        }
        if let Some(holding) = self.attempt_with_gpu_waits(miss)? {
            return Ok(Some(holding));
        }
        // Idle pages are usable as they are, so they stay. Other memory must be got anew.
        let is_usable_as_it_is =
            self.state().store.has_pages() && self.config.reuse != Reuse::Never;
        if !is_usable_as_it_is {
            self.trim(deadline)?;
        } else if self.pending_bytes(miss) > 0 {
            self.wait_for_work(deadline)?;
        }
        self.state().release_leftovers()?;
        if let Some(holding) = attempt()? {
            return Ok(Some(holding));
        }
        self.release_deferred(deadline)?;
        for sibling in self.family.pools().iter().filter(|&pool| !std::ptr::eq(&**pool, self)) {
            if sibling.placer.outside().is_some() || sibling.state().idle_bytes() > 0 {
                sibling.trim(deadline)?;
            }
        }
        self.attempt(&mut self.state(), &Miss { effort: Effort::LastResort, ..*miss })
    }

    fn attempt_with_gpu_waits(&self, miss: &Miss<'_>) -> Attempt<Holding> {
        // Whole segments are waited for where they are placed, since only some lengths fit.
        if miss.len as u64 > self.placer.largest_hit() || !miss.can_wait_on_gpu()? {
            return Ok(None);
        }
        for _ in 0..GPU_WAIT_ROUNDS {
            let mut state = self.state();
            // Ordering streams behind each other is not worth it for a request that cannot fit.
            if state.idle_bytes() + state.store.room(true)? < miss.request.size {
                break;
            }
            let mut gained_any = false;
            for offer in state.offers(miss, &[Class::Large, Class::Small], 0..=u64::MAX) {
                if offer.take(miss)? {
                    gained_any = true;
                    if let Some(holding) = self.attempt(&mut state, miss)? {
                        return Ok(Some(holding));
                    }
                }
            }
            if !gained_any {
                break;
            }
        }
        Ok(None)
    }

    /// Says whether to try again. An allocation made by the callback does not call it again.
    fn ask_callback(&self, miss: &Miss<'_>, report: &OutOfMemory) -> bool {
        let could_fit = miss.len as u64 <= self.state().store.capacity();
        match &self.config.on_pressure {
            Some(callback)
                if could_fit
                    && miss.patience == Patience::Bounded
                    && !IN_CALLBACK.replace(true) =>
            {
                let _leave = LeaveCallback;
                callback.0(report)
            }
            _ => false,
        }
    }
}
