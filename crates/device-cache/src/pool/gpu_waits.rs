//! Taking memory that is still busy, by making the stream that needs it wait on the GPU.
//!
//! Each wait ties two streams together, so those that bring the most memory are made first.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gpu_sys::Result;
use gpu_sys::sync::{Pending, SyncPoint};
use vramp_placement::{Class, Extent, FreeRange, GRANULE, Pick};

use super::State;
use super::exchange::{give, newest, pass};
use super::miss::Miss;
use crate::config::Reuse;
use crate::shard::{PendingFree, SharedShard};

/// Busy memory of one shard and class.
pub(super) struct Offer {
    holder: SharedShard,
    class: Class,
    bytes: u64,
    /// What to wait for besides the holder. With none, the offer is the holder's free ranges.
    other_users: Vec<SyncPoint>,
    lens: RangeInclusive<u64>,
}

impl State {
    /// The busy memory of `classes` in ranges of `lens`, most bytes first.
    pub(super) fn offers(
        &self,
        miss: &Miss<'_>,
        classes: &[Class],
        lens: RangeInclusive<u64>,
    ) -> Vec<Offer> {
        let (mut offers, timeline) = (Vec::<Offer>::new(), &miss.shard.timeline);
        let may_give =
            |holder: &&SharedShard| self.reuse != Reuse::Never || Arc::ptr_eq(holder, miss.shard);
        for holder in self.shards_in_view().iter().filter(may_give) {
            let (safe, first) = (timeline.followed(&holder.timeline), offers.len());
            let offer = |class, bytes, other_users| Offer {
                holder: holder.clone(),
                class,
                bytes,
                other_users,
                lens: lens.clone(),
            };
            holder.with_flushed(|state| {
                for Pending { value, bytes, until, .. } in state.pending.iter() {
                    if !classes.contains(&value.class) || !lens.contains(bytes) {
                        continue;
                    }
                    let is_alike = |it: &&mut Offer| {
                        it.class == value.class && have_same_streams(&it.other_users, until)
                    };
                    match offers[first..].iter_mut().find(is_alike) {
                        Some(it) => {
                            it.bytes += bytes;
                            for (known, point) in it.other_users.iter_mut().zip(until) {
                                known.stamp = known.stamp.max(point.stamp);
                            }
                        }
                        None => offers.push(offer(value.class, *bytes, until.clone())),
                    }
                }
                for &class in classes.iter().filter(|_| safe < holder.timeline.now()) {
                    let ranges = state.heaps[class].free_ranges(*lens.start());
                    let busy =
                        ranges.filter(|range| range.stamp > safe && is_useful(range, &lens, miss));
                    let bytes = busy.map(|range| range.stamped_end - range.start).sum();
                    offers.extend((bytes > 0).then(|| offer(class, bytes, Vec::new())));
                }
            });
        }
        offers.sort_by_key(|offer| Reverse(offer.bytes));
        offers
    }

    /// Takes one offer after another until `place` succeeds, if the stream can wait at all.
    pub(super) fn place_by_waiting<T>(
        &self,
        miss: &Miss<'_>,
        class: Class,
        lens: RangeInclusive<u64>,
        place: impl Fn() -> Option<T>,
    ) -> Result<Option<T>> {
        if miss.can_wait_on_gpu(self.reuse)? {
            for offer in self.offers(miss, &[class], lens) {
                if offer.take(miss)?
                    && let Some(placed) = place()
                {
                    return Ok(Some(placed));
                }
            }
        }
        Ok(None)
    }
}

impl Offer {
    /// Makes the missing stream wait, and gives it the memory. Says whether there was any.
    pub fn take(&self, miss: &Miss<'_>) -> Result<bool> {
        let (holder, shard, timeline) = (&*self.holder, miss.shard, &miss.shard.timeline);
        let wanted = |range: &FreeRange| is_useful(range, &self.lens, miss);
        let pick = Pick::Where(*self.lens.start(), &wanted);
        // Only blocks that are pending by now are covered by the wait for their holder.
        let covered = holder.state.with(|state| state.pending.next_serial());
        let newest =
            self.other_users.is_empty().then(|| newest(holder, self.class, pick)).flatten();
        let own_work = SyncPoint {
            timeline: holder.timeline.clone(),
            stamp: newest.unwrap_or(holder.timeline.now()),
        };
        for point in self.other_users.iter().chain([&own_work]).filter(|it| !it.precedes(timeline))
        {
            timeline.follow(miss.asked.stream, &point.timeline, point.stamp)?;
        }
        if self.other_users.is_empty() {
            return pass(holder, self.class, pick, shard);
        }
        let covered = if own_work.precedes(timeline) { covered } else { 0 };
        let is_ready = |it: &Pending<PendingFree>| {
            it.serial < covered
                && it.value.class == self.class
                && it.until.iter().all(|point| point.precedes(timeline))
        };
        let extents = holder.state.with(|state| {
            let ready = state.pending.take_chosen(is_ready);
            let detach =
                |id| Extent { stamp: timeline.now(), ..state.heaps[self.class].detach(id) };
            ready.into_iter().flat_map(|it| it.value.blocks).map(detach).collect()
        });
        Ok(give(shard, self.class, extents))
    }
}

/// A short hole between live blocks is of use only if it holds the request.
fn is_useful(range: &FreeRange, lens: &RangeInclusive<u64>, miss: &Miss<'_>) -> bool {
    lens.contains(&range.len) && (range.at_edge || range.len >= miss.need.request.size.min(GRANULE))
}

fn have_same_streams(left: &[SyncPoint], right: &[SyncPoint]) -> bool {
    let timeline = |point: &SyncPoint| Arc::as_ptr(&point.timeline);
    left.iter().map(timeline).eq(right.iter().map(timeline))
}
