//! What is tried before a request is refused, the least disruptive first.

use std::sync::atomic::Ordering::Relaxed;

use gpu_sys::sync::Deadline;
use vramp_pages::Attempt;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, MIB, ReclaimLevel};

use super::miss::Miss;
use super::pressure::Pressure;
use super::report::PoolUsage;
use super::spill::{Spill, Spilling};
use super::{HostPages, Membership, Pool};
use crate::config::Reuse;
use crate::error::{ErrorKind, OutOfMemory, Result};
use crate::placement::Placement;
use crate::request::{BlockRequest, MayBlock};
use crate::shard::Visitor;
use crate::spill_scope::SpillScope;

/// Other threads may free and merge ranges while they are being ordered, or take what was gathered.
const GPU_WAIT_ROUNDS: usize = 3;

/// How often a request waits for deferred frees. Other threads may take those, and free more for ever.
const DEFERRED_FREE_ROUNDS: usize = 3;

impl Pool {
    /// The one path for a shortage, in this pool or in its graph pool `member`. It tries `reclaim`,
    /// and again after each thing that makes room, then `spill`, and in the end refuses the request.
    pub(super) fn handle_oom<T>(
        &self,
        request: &BlockRequest<'_>,
        member: Option<&Membership>,
        reclaim: impl Fn(Deadline) -> Attempt<T>,
        spill: impl Fn(&Spill, Deadline) -> Spilling<T>,
        usage: impl Fn() -> PoolUsage,
    ) -> Result<T> {
        let BlockRequest { len, may_block, .. } = *request;
        let (mut last_live, mut rounds, mut pressure) = (None, 0, Pressure::new(self, request));
        let is_within_capacity = len as u64 <= self.state().table.capacity();
        let could_fit = is_within_capacity && may_block == MayBlock::Yes;
        // One bound covers all waits. A collective's kernels may be waiting for this very thread.
        let mut deadline =
            if may_block == MayBlock::No { Deadline::now() } else { self.deadline() };
        loop {
            let was_open = self.device.has_open_capture();
            if let Some(placed) = reclaim(deadline)? {
                return Ok(placed);
            }
            if member.is_none() {
                self.check_awake()?;
            }
            // Another thread's capture holds off what must wait for the whole device.
            let captures_have_ended = || {
                (was_open || self.device.has_open_capture())
                    && could_fit
                    && self.wait_for_captures(deadline)
            };
            if rounds == 0
                && is_within_capacity
                && self.drop_idle_scratch_of_group() | captures_have_ended()
                && let Some(placed) = reclaim(deadline)?
            {
                return Ok(placed);
            }
            let left = deadline.left();
            let describe = || self.describe_shortage(len, usage(), member.map(|it| it.id));
            let report = describe();
            self.group.shortages.fetch_add(u64::from(could_fit && rounds == 0), Relaxed);
            let mut has_changed = || {
                let now = (self.group.allocated_bytes(), report.device_free);
                last_live.replace(now) != Some(now)
            };
            let mut has_waited = || {
                self.group.defers_frees.load(Relaxed)
                    && has_changed()
                    && self.wait_for_deferred_frees(rounds)
            };
            if !(could_fit && (has_waited() || pressure.relieve(&report)?)) {
                let deadline = Deadline::after(left);
                let not_spilled = match self.spill_with(request, deadline, &spill)? {
                    Ok(placed) => return Ok(placed),
                    Err(why) => why,
                };
                if request.spill_scope == SpillScope::NotYet {
                    // The caller will ask again, so this is no refusal to count or to record.
                    return Err(ErrorKind::OutOfMemory(report).into());
                }
                // The attempt to spill may have trimmed.
                let report = match not_spilled {
                    None => report,
                    _ => OutOfMemory { not_spilled, ..describe() },
                };
                self.state().refusals += 1;
                tracing::debug!(%report);
                return Err(self.refuse(request, member, report));
            }
            // The time of those two is not counted.
            (rounds, deadline) = (rounds + 1, Deadline::after(left));
        }
    }

    /// Says whether to try again. That may help even if nothing is pending now, since another
    /// thread's poll can have made a free after the last attempt.
    fn wait_for_deferred_frees(&self, rounds: usize) -> bool {
        rounds < DEFERRED_FREE_ROUNDS
            && self.group.deferred_frees.wait_for(|_| true, self.deadline()).is_ok()
    }

    /// As `drop_idle_scratch`, in each pool of the group.
    pub(super) fn drop_idle_scratch_of_group(&self) -> bool {
        self.group.pools().iter().filter(|pool| pool.drop_idle_scratch()).count() > 0
    }

    /// Says whether there was any.
    pub(super) fn drop_idle_scratch(&self) -> bool {
        if !self.has_had_scratch.load(Relaxed) {
            return false;
        }
        let shards = self.state().shards.to_vec();
        let owners = shards
            .iter()
            .filter_map(|it| it.state.with(|state| state.instance.as_ref()?.upgrade()));
        owners.filter(|owner| owner.release_scratch()).count() > 0
    }

    pub(super) fn reclaim(&self, miss: &Miss<'_>, deadline: Deadline) -> Attempt<Placement> {
        let attempt = || self.attempt(&mut self.state(), miss);
        let is_beyond_limit = || self.state().is_beyond_limit(miss);
        // What counts as live may be kept only by a graph that was dropped in flight.
        let could_fit = miss.asked.len as u64 <= self.state().table.capacity();
        if could_fit && is_beyond_limit() && !self.device.poll_deferred() {
            self.release_deferred(self.wait_for_free_guards(deadline))?;
        }
        if is_beyond_limit() {
            return Ok(None);
        }
        if let Some(placement) = attempt()? {
            return Ok(Some(placement));
        }
        let deadline = self.wait_for_free_guards(deadline);
        if let Some(placement) = self.attempt_with_gpu_waits(miss)? {
            return Ok(Some(placement));
        }
        // Idle pages are usable as they are, so they stay. Other memory must be got anew, and so
        // must pages for a small block that its alignment makes long, since those are never joined.
        let is_long_and_small =
            miss.need.request.class() == Class::Small && miss.need.request.span() > MIB;
        let is_usable_as_it_is = self.state().pages().has_pages()
            && self.config.reuse != Reuse::Never
            && !is_long_and_small;
        let is_usable_as_it_is = is_usable_as_it_is && !self.state().has_idle_growable_pages();
        if self.config.keeps_addresses() {
            // All at once, or each request would make a shortage of its own, and each one a wait.
            self.trim_group(deadline, HostPages::Keep)?;
        } else if !is_usable_as_it_is {
            self.trim(deadline, HostPages::Keep)?;
        } else if self.pending_bytes(miss) > 0 {
            self.wait_for_dirty(Visitor::Shortage, deadline)?;
        }
        self.state().release_leftovers()?;
        if let Some(placement) = attempt()? {
            return Ok(Some(placement));
        }
        self.release_deferred(deadline)?;
        for sibling in self.group.pools().iter().filter(|&pool| !std::ptr::eq(&**pool, self)) {
            if sibling.placer.outside().is_some() || sibling.state().idle_bytes() > 0 {
                sibling.trim(deadline, HostPages::Keep)?;
            }
        }
        self.group.pools().iter().try_for_each(|pool| pool.trim_members(deadline))?;
        // A trim that finds no idle page does not wait, but other streams' holes need that too.
        if self.config.reuse == Reuse::Never && self.state().could_hold(miss)? {
            self.wait_for_dirty(Visitor::Shortage, deadline)?;
            self.state().release_leftovers()?;
        }
        self.attempt(&mut self.state(), &miss.at(ReclaimLevel::LastResort))
    }

    fn attempt_with_gpu_waits(&self, miss: &Miss<'_>) -> Attempt<Placement> {
        // Whole segments are waited for where they are placed, since only some lengths fit.
        if miss.asked.len as u64 > self.placer.largest_hit()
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
            let classes = [Class::Large, Class::Small];
            for offer in state.search(miss, |state| state.offers(miss, &classes, 0..=u64::MAX)) {
                if offer.take(miss)? {
                    gained_any = true;
                    if let Some(placement) = self.attempt(&mut state, miss)? {
                        return Ok(Some(placement));
                    }
                }
            }
            if !gained_any {
                break;
            }
        }
        Ok(None)
    }
}
