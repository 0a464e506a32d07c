//! `fitted`: one driver allocation for each buffer, of nearly its size. Every pointer is then the start
//! of a `cuMemAlloc`, as classic IPC handles need.

use vramp_pages::Attempt;
use vramp_placement::policy::Need;
use vramp_placement::{Class, GRANULE, MIB};

use super::{Miss, Placer, State};
use crate::placement::Placement;
use crate::request::ALIGNMENT;

/// A buffer takes at most one part in this many more than the driver would have given it.
const PRECISION: u64 = 128;
/// What the pool may hold beyond its highest demand, besides one such part.
const SLACK: u64 = 32 * MIB;

pub(super) struct Fitted;

impl Placer for Fitted {
    fn largest_hit(&self) -> u64 {
        0
    }

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement> {
        let len = rounded(miss.asked.len as u64 + (miss.need.request.align - ALIGNMENT as u64));
        let (fits, demand) = (len..=len + len / PRECISION, state.demand_with(len));
        let ceiling = demand + demand / PRECISION + SLACK;
        let within =
            Miss { need: Need { limit: ceiling.min(miss.need.limit), ..miss.need }, ..*miss };
        if let Some(placement) = state.place_whole(&within, len, Some(fits))? {
            return Ok(Some(placement));
        }
        let may_stay_idle = ceiling.saturating_sub(state.allocated() + len);
        state.shed(miss.asked.stream.device(), may_stay_idle, |_| true)?;
        state.place_whole(miss, len, None)
    }
}

/// The driver itself rounds to 512 bytes, and large allocations to whole pages. Coarser steps for small
/// ones let sizes that differ a little share their memory.
fn rounded(len: u64) -> u64 {
    match Class::of(len) {
        Class::Small => len.next_multiple_of((len.next_power_of_two() / 2 / PRECISION).max(512)),
        _ => len.next_multiple_of(GRANULE),
    }
}
