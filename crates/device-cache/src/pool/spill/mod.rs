//! Giving a request host pages, when the device has no room for it or will have none later.

mod review;
mod unspill;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpu_sys::sync::Deadline;
use vramp_pages::{Attempt, Budget, HostObstacle, PageTable};
use vramp_placement::policy::{self, Backing};
use vramp_placement::{Class, Heaps, IdleRanges, Location, ReclaimLevel};

use super::gather::Gatherer;
use super::miss::Miss;
use super::trim::HostPages;
use super::{Pool, State};
use crate::config::Config;
use crate::error::NotSpilled;
use crate::forecast::{ColdCount, Forecast};
use crate::placement::Placement;
use crate::request::{BlockRequest, MayBlock};
use crate::shard::Shard;
use crate::spill_scope::SpillScope;
use crate::watcher::FirstSpill;
pub(super) use review::Review;

/// What the pools of a cache that spills share.
#[derive(Debug)]
pub(crate) struct Spill {
    pub budget: Arc<Budget>,
    idle_time: Duration,
    pub forecast: Arc<Forecast>,
    has_warned: AtomicBool,
}

/// What an attempt to spill has placed, or why it has placed nothing.
pub(super) type Spilling<T> = gpu_sys::Result<Result<T, NotSpilled>>;

impl Spill {
    pub fn new(config: &Config) -> Option<Self> {
        (config.spill > 0).then(|| Self {
            budget: Budget::new(config.spill as u64, 0),
            idle_time: config.spill_idle,
            forecast: Arc::default(),
            has_warned: false.into(),
        })
    }

    /// What to leave free on a device of `total` bytes. A job that spills keeps the device full, and
    /// the driver still needs room there to load kernels and to map pages.
    pub fn headroom(total: u64) -> u64 {
        (total / 256).min(512 << 20)
    }

    /// Why a table has just failed to spill.
    pub(super) fn obstacle_in(&self, table: &mut PageTable) -> NotSpilled {
        match table.take_host_obstacle() {
            _ if !table.map().has_pages() => NotSpilled::NoPages,
            Some(HostObstacle::Limit) => NotSpilled::Limit(self.budget.limit() as usize),
            Some(HostObstacle::HostFull(spare)) => NotSpilled::HostFull(spare as usize),
            Some(HostObstacle::Driver(error)) => NotSpilled::Driver(error),
            None => NotSpilled::NoMapping,
        }
    }
}

impl Pool {
    /// The last step of a shortage, in this pool or in one of its graph pools. The error is `None` if
    /// spilling is not on offer for the request.
    pub(super) fn spill_with<T>(
        &self,
        request: &BlockRequest<'_>,
        deadline: Deadline,
        place: impl Fn(&Spill, Deadline) -> Spilling<T>,
    ) -> gpu_sys::Result<Result<T, Option<NotSpilled>>> {
        let spill = match (&self.group.spill, request.spill_scope, request.may_block) {
            (None, ..) | (_, SpillScope::NotYet, _) | (.., MayBlock::No) => return Ok(Err(None)),
            (_, SpillScope::Never, _) => return Ok(Err(Some(NotSpilled::Scope))),
            (Some(spill), ..) => spill,
        };
        let deadline = self.wait_for_free_guards(deadline);
        let mut outcome = place(spill, deadline)?;
        // Other pools and streams may hold idle host pages.
        if outcome.is_err() && spill.budget.spent() > 0 {
            self.trim_group(deadline, HostPages::Release)?;
            outcome = place(spill, deadline)?;
        }
        if outcome.is_ok() {
            self.warn_once(spill, request);
        }
        Ok(outcome.map_err(Some))
    }

    /// Places a block in all that the device can spare, and the rest on the host.
    pub(super) fn spill(
        &self,
        spill: &Spill,
        miss: &Miss<'_>,
        deadline: Deadline,
    ) -> Spilling<Placement> {
        if !self.state().pages().has_pages() {
            return Ok(Err(NotSpilled::NoPages));
        }
        // The shortage has skipped these steps if they could not make room for the whole block.
        self.group.deferred_frees.wait_for(|_| true, deadline)?;
        if self.others_have_idle_pages(miss.shard) {
            self.trim_group(deadline, HostPages::Keep)?;
        }
        let (has_others, has_many_aliases) = {
            let state = self.state();
            (state.others_have_holes(miss.shard), !policy::may_add_alias(&state.table))
        };
        let has_waited = (has_others || has_many_aliases) && self.wait_for_work(deadline)?;
        let mut state = self.state();
        if has_waited && has_many_aliases {
            state.release_leftovers()?;
        }
        let level = if has_waited { ReclaimLevel::LastResort } else { ReclaimLevel::Thorough };
        let placed = self.attempt_spill(spill, &mut state, &miss.at(level), u64::MAX)?;
        Ok(placed.ok_or_else(|| spill.obstacle_in(&mut state.table)))
    }

    /// Places a cold block on the host, as far as it would crowd out hot ones later. `None` leaves it
    /// to the usual way.
    pub(super) fn place_cold(&self, miss: &Miss<'_>) -> Attempt<Placement> {
        let (Some(spill), SpillScope::Cold { scratch }) =
            (&self.group.spill, miss.asked.spill_scope)
        else {
            return Ok(None);
        };
        let (live, mut state) = (self.live_in_group(), self.state());
        let capacity = self.group.budget.spent() + state.table.room()?;
        let room = spill.forecast.room_for_cold(
            capacity,
            live.saturating_add(scratch),
            spill.budget.spent(),
        );
        if miss.need.request.size <= room || !state.pages().has_pages() {
            return Ok(None);
        }
        let placed = self.attempt_spill(spill, &mut state, miss, room)?;
        drop(state);
        Ok(placed.inspect(|_| self.warn_once(spill, miss.asked)))
    }

    /// What counts a cold buffer in the forecast.
    pub(crate) fn count_cold(
        &self,
        request: &BlockRequest<'_>,
        placed: &Placement,
    ) -> Option<ColdCount> {
        let spill = self.group.spill.as_ref().filter(|_| request.spill_scope.is_cold())?;
        Some(spill.forecast.count(request.shape.size, request.shape.size - placed.spilled_bytes()))
    }

    /// Follows each miss that has been served. A pool's peak is reached at one of those, or nearly so.
    pub(super) fn observe_peak(&self, request: &BlockRequest<'_>) {
        let is_hot = matches!(request.spill_scope, SpillScope::Usual | SpillScope::NotYet);
        if let Some(spill) = self.group.spill.as_ref().filter(|_| is_hot) {
            spill.forecast.observe(self.live_in_group());
        }
    }

    fn attempt_spill(
        &self,
        spill: &Spill,
        state: &mut State,
        miss: &Miss<'_>,
        device_bytes: u64,
    ) -> Attempt<Placement> {
        if self.is_asleep() {
            return Ok(None);
        }
        let (request, is_captured) = (miss.need.request, is_captured(miss));
        let placed = state.search(miss, |state| {
            policy::place_spilled(&mut Gatherer { state, miss }, request, device_bytes)
        })?;
        Ok(placed.map(|placed| {
            let placement = Placement::spilled(placed, request.size);
            miss.shard.state.with(|it| miss.shard.admit(it, &placement, miss.asked));
            state.sample_usage();
            state.note_spill(spill.idle_time, is_captured);
            placement
        }))
    }

    /// A graph pool counts with all its memory, which its graphs use at every launch.
    fn live_in_group(&self) -> u64 {
        let figures = self.group.pools().into_iter().map(|pool| {
            let state = pool.state();
            (state.allocated(), state.table.held_bytes())
        });
        let (live, held) = figures.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        live + self.group.budget.spent().saturating_sub(held)
    }

    /// Whether a trim would free device pages that `shard` cannot use as they are.
    fn others_have_idle_pages(&self, shard: &Shard) -> bool {
        let of_pools = self.group.pools().into_iter().any(|pool| {
            let (state, mut own) = (pool.state(), IdleRanges::default());
            if std::ptr::eq(&*pool, self) {
                shard.with_flushed(|it| own.add(it.heaps.all()));
            }
            state.shards.iter().any(|it| it.has_pending())
                || state.bytes_of_idle_pages(Location::Device)
                    > own.bytes_at(state.pages(), Location::Device)
        });
        of_pools || self.group.members().iter().any(|member| member.can_release())
    }

    fn warn_once(&self, spill: &Spill, request: &BlockRequest<'_>) {
        let spilled = spill.budget.spent() as usize;
        if spilled == 0 || spill.has_warned.swap(true, Relaxed) {
            return;
        }
        let (device, requested, location) = (self.device.ordinal(), request.len, request.location);
        let is_cold = request.spill_scope.is_cold();
        let first = FirstSpill { device, requested, spilled, is_cold, location };
        match &self.config.watcher {
            Some(watcher) => watcher.first_spill(&first),
            None => first.warn(location),
        }
    }
}

impl State {
    fn others_have_holes(&self, shard: &Shard) -> bool {
        let has_holes =
            |heaps: &Heaps| heaps[Class::Large].free_len() + heaps[Class::Spilled].free_len() > 0;
        let mut others = self.shards.iter().filter(|other| !std::ptr::eq(&****other, shard));
        others.any(|other| other.state.with(|state| has_holes(&state.heaps)))
    }
}

/// Whether the block is for a capture that nobody has announced. A stream that cannot be asked may be in one.
fn is_captured(miss: &Miss<'_>) -> bool {
    miss.asked.stream.is_capturing() != Ok(false)
}
