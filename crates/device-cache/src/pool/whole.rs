//! Finding room for a block that is a whole segment.

use std::ops::RangeInclusive;

use gpu_sys::Result;
use vramp_placement::Search;

use super::exchange::{Pick, give, pass};
use super::{Effort, Miss, State};
use crate::Reuse;
use crate::backing::{Attempt, Growth};
use crate::holding::Holding;
use crate::request::Class;

impl State {
    /// Reuses an idle segment whose length `fits`, or else gets one of `new_len`.
    pub(crate) fn place_whole(
        &mut self,
        miss: &Miss<'_>,
        new_len: u64,
        fits: Option<RangeInclusive<u64>>,
    ) -> Attempt<Holding> {
        let (shard, align) = (miss.shard(), miss.request.align);
        if let Some(fits) = fits {
            let place = || {
                shard.state.with(|state| {
                    let heap = &mut state.heaps[Class::Whole];
                    let range = heap
                        .best_fit(*fits.start(), Search::Full)
                        .filter(|it| fits.contains(&it.len))?;
                    Some(Holding::whole(
                        heap.carve(&range, range.start..range.end()),
                        range.len,
                        align,
                    ))
                })
            };
            give(shard, Class::Whole, self.take_unowned(Class::Whole));
            if let Some(holding) = place() {
                return Ok(Some(holding));
            }
            for donor in self.donors(miss) {
                if pass(donor, Class::Whole, Pick::BestFit(*fits.start(), *fits.end()), shard)?
                    && let Some(holding) = place()
                {
                    return Ok(Some(holding));
                }
            }
            if (self.reuse == Reuse::Wait || miss.effort > Effort::Usual)
                && let Some(holding) =
                    self.place_by_waiting(miss, Class::Whole, fits.clone(), place)?
            {
                return Ok(Some(holding));
            }
        }
        let growth = Growth { class: Class::Whole, at: None, least: new_len, request: new_len };
        Ok(self.store.grow(growth)?.map(|extent| {
            let id = shard.state.with(|state| state.heaps[Class::Whole].attach_in_use(extent));
            Holding::whole(vramp_placement::Block { id, start: extent.start }, extent.len, align)
        }))
    }

    /// Releases idle segments whose length is not `cacheable`, and the longest others down to
    /// `max_cached` bytes. It does nothing unless that needs no wait.
    pub(crate) fn shed(&mut self, max_cached: u64, cacheable: impl Fn(u64) -> bool) -> Result<()> {
        let is_surplus = |idle: u64, len| idle > max_cached || !cacheable(len);
        let idle = self.idle_bytes();
        let pick = Pick::Where { min_len: 0, wanted: &|range| is_surplus(idle, range.len) };
        let has_surplus = self
            .shards
            .iter()
            .any(|shard| pick.newest(shard, Class::Whole).is_some())
            || self.unowned[Class::Whole].free_ranges(0).any(|range| is_surplus(idle, range.len));
        if !has_surplus || !self.store.can_free_at_once()? {
            return Ok(());
        }
        self.release_picked(pick, |state, range| is_surplus(state.idle_bytes(), range.len))
    }
}
