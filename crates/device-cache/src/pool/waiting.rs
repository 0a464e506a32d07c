//! Taking memory that is still busy, by making the stream that needs it wait on the GPU.
//!
//! Each wait ties two streams together, so those that bring the most memory are made first.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gpu_sys::Result;
use vramp_placement::{Extent, FreeRange};

use super::exchange::{Pick, give, pass};
use super::{Miss, State};
use crate::Reuse;
use crate::backing::sizing;
use crate::request::Class;
use crate::shard::Shard;
use crate::timeline::Moment;

/// Busy memory of one shard and class.
pub(super) struct Offer {
    holder: Arc<Shard>,
    class: Class,
    bytes: u64,
    /// What to wait for besides the holder. With none, the offer is the holder's free ranges.
    other_users: Vec<Moment>,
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
        let (mut offers, timeline) = (Vec::<Offer>::new(), &miss.shard().timeline);
        let may_give = |holder: &&Arc<Shard>| {
            self.reuse != Reuse::Never || std::ptr::eq(&***holder, miss.shard())
        };
        for holder in self.shards.iter().filter(may_give) {
            let (safe, first) = (timeline.followed(&holder.timeline), offers.len());
            let offer = |class, bytes, other_users| Offer {
                holder: holder.clone(),
                class,
                bytes,
                other_users,
                lens: lens.clone(),
            };
            holder.state.with(|state| {
                holder.flush_recent(state);
                for lingering in &state.lingering {
                    if !classes.contains(&lingering.class) || !lens.contains(&lingering.size) {
                        continue;
                    }
                    let is_alike = |it: &&mut Offer| {
                        it.class == lingering.class
                            && have_same_streams(&it.other_users, &lingering.until)
                    };
                    match offers[first..].iter_mut().find(is_alike) {
                        Some(it) => {
                            it.bytes += lingering.size;
                            for (known, moment) in it.other_users.iter_mut().zip(&lingering.until) {
                                known.stamp = known.stamp.max(moment.stamp);
                            }
                        }
                        None => offers.push(offer(
                            lingering.class,
                            lingering.size,
                            lingering.until.clone(),
                        )),
                    }
                }
                for &class in classes {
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
        let (holder, shard, timeline) = (&*self.holder, miss.shard(), &miss.shard().timeline);
        let wanted = |range: &FreeRange| is_useful(range, &self.lens, miss);
        let pick = Pick::Where { min_len: *self.lens.start(), wanted: &wanted };
        // Only blocks that linger at this point are covered by the wait for their holder.
        let lingered = holder.state.with(|state| state.lingering.len());
        let newest = self.other_users.is_empty().then(|| pick.newest(holder, self.class)).flatten();
        let own_work = Moment {
            timeline: holder.timeline.clone(),
            stamp: newest.unwrap_or(holder.timeline.now()),
        };
        for moment in self.other_users.iter().chain([&own_work]).filter(|it| !timeline.follows(it))
        {
            timeline.follow(&miss.lease.stream, moment)?;
        }
        if self.other_users.is_empty() {
            return pass(holder, self.class, pick, shard);
        }
        let lingered = if timeline.follows(&own_work) { lingered } else { 0 };
        let extents = holder.state.with(|state| {
            let ready = state.lingering.extract_if(..lingered, |it| {
                it.class == self.class && it.until.iter().all(|moment| timeline.follows(moment))
            });
            let detach =
                |id| Extent { stamp: timeline.now(), ..state.heaps[self.class].detach(id) };
            ready.flat_map(|lingering| lingering.blocks).map(detach).collect()
        });
        Ok(give(shard, self.class, extents))
    }
}

/// A scrap between live blocks is of use only if it holds the request.
fn is_useful(range: &FreeRange, lens: &RangeInclusive<u64>, miss: &Miss<'_>) -> bool {
    lens.contains(&range.len)
        && (range.at_edge || range.len >= miss.request.size.min(sizing::GRANULE))
}

fn have_same_streams(left: &[Moment], right: &[Moment]) -> bool {
    let timeline = |moment: &Moment| Arc::as_ptr(&moment.timeline);
    left.iter().map(timeline).eq(right.iter().map(timeline))
}
