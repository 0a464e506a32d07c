//! What is tried before a request is refused, the least disruptive first.

use std::cell::Cell;

use super::{Deadline, Effort, Miss, Patience, Pool};
use crate::backing::Attempt;
use crate::holding::Holding;
use crate::request::{Class, MIB};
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
    /// Tries `reclaim` for a request of `len` bytes, and again after each thing that makes room.
    pub fn relieve<T>(
        &self,
        len: usize,
        patience: Patience,
        reclaim: impl Fn(Deadline) -> Attempt<T>,
        describe: impl Fn() -> OutOfMemory,
    ) -> Result<T> {
        let (mut last_live, mut callbacks) = (None, 0);
        let is_within_capacity = len as u64 <= self.state().store.capacity();
        let could_fit = is_within_capacity && patience == Patience::Bounded;
        // One bound covers all waits. A collective's kernels may be waiting for this very thread.
        let mut deadline =
            if patience == Patience::None { Deadline::now() } else { self.deadline() };
        loop {
            let was_open = self.device.has_open_capture();
            if let Some(placed) = reclaim(deadline)? {
                return Ok(placed);
            }
            // Another thread's capture holds off what must wait for the whole device.
            let outlasts_captures = || {
                (was_open || self.device.has_open_capture())
                    && could_fit
                    && self.outlast_captures(deadline)
            };
            if callbacks == 0
                && is_within_capacity
                && self.drop_idle_scratch() | outlasts_captures()
                && let Some(placed) = reclaim(deadline)?
            {
                return Ok(placed);
            }
            let left = deadline.left();
            let report = describe();
            let live: u64 =
                self.family.pools().iter().map(|pool| pool.state().allocated()).sum::<u64>()
                    + self.family.private_pools().iter().map(|pool| pool.allocated()).sum::<u64>();
            let has_changed =
                last_live.replace((live, report.device_free)) != Some((live, report.device_free));
            if !(has_changed
                && could_fit
                && callbacks < MAX_CALLBACKS
                && self.ask_callback(&report))
            {
                self.state().refusals += 1;
                tracing::debug!(%report);
                return Err(ErrorKind::OutOfMemory(report).into());
            }
            // The callback's own time is no wait.
            (callbacks, deadline) = (callbacks + 1, Deadline::after(left));
        }
    }

    /// Says whether there was any.
    fn drop_idle_scratch(&self) -> bool {
        let pools = self.family.pools();
        let shards = Vec::from_iter(pools.iter().flat_map(|pool| pool.state().shards.clone()));
        let handles =
            shards.iter().filter_map(|shard| shard.state.with(|state| state.handle.upgrade()));
        handles.filter(|handle| handle.release_scratch()).count() > 0
    }

    pub(super) fn reclaim(&self, miss: &Miss<'_>, deadline: Deadline) -> Attempt<Holding> {
        let attempt = || self.attempt(&mut self.state(), miss);
        let is_beyond_limit = || self.state().is_beyond_limit(miss);
        // What counts as live may be kept only by a graph that was dropped in flight.
        let could_fit = miss.len as u64 <= self.state().store.capacity();
        if could_fit && is_beyond_limit() && !self.device.poll_deferred() {
            self.release_deferred(self.outlast_free_guards(deadline))?;
        }
        if is_beyond_limit() {
            return Ok(None);
        }
        if let Some(holding) = attempt()? {
            return Ok(Some(holding));
        }
        let deadline = self.outlast_free_guards(deadline);
        if let Some(holding) = self.attempt_with_gpu_waits(miss)? {
            return Ok(Some(holding));
        }
        // Idle pages are usable as they are, so they stay. Other memory must be got anew, and so
        // must pages for a small block that its alignment makes long, since those are never joined.
        let is_long_and_small = miss.request.class() == Class::Small && miss.request.span() > MIB;
        let is_usable_as_it_is = self.state().store.has_pages()
            && self.config.reuse != Reuse::Never
            && !is_long_and_small;
        if self.config.keeps_addresses() {
            // All at once, or each request would make a shortage of its own, and each one a wait.
            self.trim_family(deadline)?;
        } else if !is_usable_as_it_is {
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
        self.family.private_pools().iter().try_for_each(|pool| pool.trim(deadline))?;
        // A trim that finds no idle page does not wait, but other streams' holes need that too.
        if self.config.reuse == Reuse::Never && self.state().could_hold(miss)? {
            self.wait_for_work(deadline)?;
            self.state().release_leftovers()?;
        }
        self.attempt(&mut self.state(), &Miss { effort: Effort::LastResort, ..*miss })
    }

    fn attempt_with_gpu_waits(&self, miss: &Miss<'_>) -> Attempt<Holding> {
        // Whole segments are waited for where they are placed, since only some lengths fit.
        if miss.len as u64 > self.placer.largest_hit()
            || !miss.can_wait_on_gpu(self.config.reuse)?
        {
            return Ok(None);
        }
        for _ in 0..GPU_WAIT_ROUNDS {
            let mut state = self.state();
            // Ordering streams behind each other is not worth it for a request that cannot fit.
            if !state.could_hold(miss)? {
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
    fn ask_callback(&self, report: &OutOfMemory) -> bool {
        match &self.config.on_pressure {
            Some(callback) if !IN_CALLBACK.replace(true) => {
                let _leave = LeaveCallback;
                callback.0(report)
            }
            _ => false,
        }
    }
}
