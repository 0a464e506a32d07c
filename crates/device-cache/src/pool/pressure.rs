//! What is tried before a request is refused, the least disruptive first.

use std::sync::Arc;

use gpu_sys::{Result, Stream};
use vramp_placement::FreeRange;

use super::exchange::{Pick, awaited_by, give};
use super::sizing::SMALL_STEP;
use super::{Attempt, Placement, Pool, State};
use crate::instance::Lease;
use crate::request::{Class, Request};
use crate::shard::Shard;
use crate::timeline::Moment;

/// Other threads may free and merge ranges while they are being ordered, or take what was gathered.
const ROUNDS: usize = 3;

impl Pool {
    pub(super) fn alloc_under_pressure(
        &self,
        lease: &Lease,
        request: Request,
        attempt: impl Fn(&mut State) -> Attempt<Placement>,
    ) -> Attempt<Placement> {
        if let Some(placement) = attempt(&mut self.state())? {
            return Ok(Some(placement));
        }
        for _ in 0..ROUNDS {
            let mut state = self.state();
            // Ordering streams behind each other is not worth it for a request that cannot fit.
            let idle = state.store.reserved().saturating_sub(state.allocated());
            if idle + (self.device.memory_info()?.free as u64) < request.size {
                break;
            }
            let mut holders = state.shards.clone();
            holders.sort_by_key(|holder| !Arc::ptr_eq(holder, &lease.shard));
            let mut gained_any = false;
            for holder in holders {
                if take_busy(&holder, lease, request)? {
                    gained_any = true;
                    if let Some(placement) = attempt(&mut state)? {
                        return Ok(Some(placement));
                    }
                }
            }
            if !gained_any {
                break;
            }
        }
        // Idle pages have all been usable as they are, but segments must be got anew.
        if !self.state().store.has_pages() || !self.device.poll_deferred() {
            self.trim()?;
        }
        let mut state = self.state();
        state.views.evict_down_to(0)?;
        state.store.release_stranded()?;
        attempt(&mut state)
    }
}

/// Makes the lease's stream wait on the GPU for the work on `holder`'s free memory, and takes that
/// memory. Says whether there was any.
fn take_busy(holder: &Shard, lease: &Lease, request: Request) -> Result<bool> {
    let (shard, stream) = (&*lease.shard, &lease.stream);
    let ordered = order_all_before(awaited_by(holder), stream)?;
    let is_ordered = |moment: &Moment| {
        let covers =
            |it: &Moment| Arc::ptr_eq(&it.timeline, &moment.timeline) && it.stamp >= moment.stamp;
        ordered.iter().any(covers)
    };
    if std::ptr::eq(holder, shard) {
        shard.free_lingering(is_ordered);
        return Ok(!ordered.is_empty());
    }

    let is_useful = |range: &FreeRange| range.at_edge || range.len >= request.size.min(SMALL_STEP);
    let pick = Pick::Where { min_len: 0, wanted: &is_useful };
    if ordered.is_empty() && Class::ALL.iter().all(|&class| pick.newest(holder, class).is_none()) {
        return Ok(false);
    }
    // Only blocks that lingered before this point are covered by the wait below.
    let lingered = holder.state.with(|state| state.lingering.len());
    let stamp = holder.timeline.now();
    let passed = holder.timeline.order_before(stream, stamp)?;
    let mut gained = false;
    for class in Class::ALL {
        let mut extents = holder.state.with(|state| pick.take(&mut state.heaps[class], passed));
        gained |= !extents.is_empty();
        extents.iter_mut().for_each(|extent| extent.stamp = shard.timeline.now());
        give(shard, class, extents);
    }
    if passed >= stamp {
        gained |= take_lingering(holder, lingered, is_ordered, shard);
    }
    Ok(gained)
}

/// Returns how far each timeline is now ordered before `stream`.
fn order_all_before(moments: Vec<Moment>, stream: &Stream) -> Result<Vec<Moment>> {
    let order = |moment: Moment| {
        Ok(Moment { stamp: moment.timeline.order_before(stream, moment.stamp)?, ..moment })
    };
    moments.into_iter().map(order).collect()
}

/// Moves to `shard` those of `holder`'s first `count` lingering blocks that are ordered before it.
fn take_lingering(
    holder: &Shard,
    count: usize,
    is_ordered: impl Fn(&Moment) -> bool,
    shard: &Shard,
) -> bool {
    let taken: Vec<_> = holder.state.with(|state| {
        let ready = state.lingering.extract_if(..count, |it| it.until.iter().all(&is_ordered));
        let blocks =
            ready.flat_map(|it| it.blocks.into_iter().map(move |id| (Class::of(it.size), id)));
        blocks.map(|(class, id)| (class, state.heaps[class].detach(id))).collect()
    });
    let gained = !taken.is_empty();
    for (class, mut extent) in taken {
        extent.stamp = shard.timeline.now();
        give(shard, class, vec![extent]);
    }
    gained
}
