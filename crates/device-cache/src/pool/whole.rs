//! Finding room for a block that is a whole segment.

use std::ops::RangeInclusive;

use gpu_sys::{Device, Result};
use vramp_pages::Attempt;
use vramp_placement::policy::{Backing, Growth};
use vramp_placement::{Class, Pick, Search};

use super::exchange::{give, pass};
use super::miss::Miss;
use super::{HostPages, State};
use crate::config::Reuse;
use crate::placement::Placement;
use crate::shard::{ShardState, Visitor};

impl State {
    /// Reuses an idle segment whose length `fits`, or else gets one of `new_len`.
    pub(super) fn place_whole(
        &mut self,
        miss: &Miss<'_>,
        new_len: u64,
        fits: Option<RangeInclusive<u64>>,
    ) -> Attempt<Placement> {
        let (shard, align) = (miss.shard, miss.need.request.align);
        if let Some(fits) = fits {
            let place = || {
                shard.state.with(|state| {
                    let heap = &mut state.heaps[Class::Whole];
                    let range = heap
                        .best_fit(*fits.start(), Search::Full)
                        .filter(|it| fits.contains(&it.len))?;
                    Some(Placement::whole(
                        heap.carve(&range, range.start..range.end()),
                        range.len,
                        align,
                    ))
                })
            };
            give(shard, Class::Whole, self.take_unowned(Class::Whole));
            if let Some(placement) = place() {
                return Ok(Some(placement));
            }
            for donor in self.donors(miss) {
                if pass(donor, Class::Whole, Pick::BestFit(*fits.start(), *fits.end()), shard)?
                    && let Some(placement) = place()
                {
                    return Ok(Some(placement));
                }
            }
            if (self.reuse == Reuse::Wait || miss.is_short())
                && let Some(placement) =
                    self.place_by_waiting(miss, Class::Whole, fits.clone(), place)?
            {
                return Ok(Some(placement));
            }
        }
        let growth = Growth::of(Class::Whole, new_len, miss.need.limit);
        Ok(self.table.grow(growth)?.map(|extent| {
            let id = shard.state.with(|state| state.heaps[Class::Whole].attach_in_use(extent));
            Placement::whole(vramp_placement::Block { id, start: extent.start }, extent.len, align)
        }))
    }

    /// Releases idle segments whose length is not `cacheable`, and the longest others down to
    /// `max_cached` bytes. It does nothing unless that needs no wait.
    pub(super) fn shed(
        &mut self,
        device: &Device,
        max_cached: u64,
        cacheable: impl Fn(u64) -> bool,
    ) -> Result<()> {
        let is_surplus = |idle: u64, len| idle > max_cached || !cacheable(len);
        let idle = self.idle_bytes();
        let pick = Pick::Where(0, &|range| is_surplus(idle, range.len));
        let holds_surplus = |state: &ShardState| pick.newest(&state.heaps[Class::Whole]).is_some();
        // A surplus comes from what has been freed, so between sweeps the dirty shards are enough.
        // Those that hold none become clean.
        let (is_sweeping, dirty) =
            (self.sweeps.is_sweeping(), self.shards.dirty_for(Visitor::Miss));
        let in_shards = match is_sweeping {
            true => self.shards.iter().any(|shard| shard.state.with(|state| holds_surplus(state))),
            false => dirty.drain().any(|shard| shard.end_visit(Visitor::Miss, holds_surplus)),
        };
        let has_surplus = in_shards
            || self.unowned[Class::Whole].free_ranges(0).any(|range| is_surplus(idle, range.len));
        if !has_surplus || device.frees_are_held_off() || !device.is_idle()? {
            return Ok(());
        }
        let shards = if is_sweeping { self.shards.to_vec() } else { dirty.drain().collect() };
        let released = self.release_picked(&shards, pick, HostPages::Keep, |state, range| {
            is_surplus(state.idle_bytes(), range.len)
        });
        if !is_sweeping {
            shards.iter().for_each(|shard| _ = shard.end_visit(Visitor::Miss, holds_surplus));
        }
        released
    }
}
