//! Passing free memory between streams, once that is safe.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::Result;
use vramp_placement::{Extent, FreeRange, Heap};

use super::{Miss, Pool, State};
use crate::Reuse;
use crate::backing::sizing;
use crate::holding::General;
use crate::instance::Lease;
use crate::request::Class;
use crate::shard::{Shard, ShardState};
use crate::timeline::{FINISHED, Moment};

/// Which free ranges to take from a heap.
#[derive(Clone, Copy)]
pub(super) enum Pick<'a> {
    All,
    /// The shortest whose length is within these bounds.
    BestFit(u64, u64),
    Where {
        min_len: u64,
        wanted: &'a dyn Fn(&FreeRange) -> bool,
    },
}

impl Pick<'_> {
    /// All that could be part of an idle page. Scraps between live blocks are better left to
    /// merge with those.
    pub const MOVABLE: Self =
        Self::Where { min_len: 0, wanted: &|range| range.at_edge || range.len >= sizing::GRANULE };

    /// The picked ranges, each with its part whose stamps are at most `max_stamp`.
    fn parts(self, heap: &Heap, max_stamp: u64) -> Vec<(FreeRange, Range<u64>)> {
        let from = |min_len| {
            heap.free_ranges(min_len)
                .filter_map(move |range| Some((range, range.up_to(max_stamp)?)))
        };
        let len = |(_, part): &(FreeRange, Range<u64>)| part.end - part.start;
        match self {
            Self::All => from(0).collect(),
            Self::BestFit(least, most) => from(least)
                .filter(|it| (least..=most).contains(&len(it)))
                .min_by_key(len)
                .into_iter()
                .collect(),
            Self::Where { min_len, wanted } => {
                from(min_len).filter(|(range, _)| wanted(range)).collect()
            }
        }
    }

    /// Detaches what is picked of the memory with stamps up to `max_stamp`. It keeps its stamps.
    pub fn take(self, heap: &mut Heap, max_stamp: u64) -> Vec<Extent> {
        let parts = self.parts(heap, max_stamp);
        let detach = |(range, part): (FreeRange, Range<u64>)| {
            let stamp = if part.start < range.stamped_end { range.stamp } else { FINISHED };
            let block = heap.carve(&range, part);
            Extent { stamp, ..heap.detach(block.id) }
        };
        parts.into_iter().map(detach).collect()
    }

    /// The highest stamp among the picked ranges, if there are any.
    pub fn newest(self, shard: &Shard, class: Class) -> Option<u64> {
        let parts = shard.state.with(|state| self.parts(heap_of(shard, state, class), u64::MAX));
        parts.iter().map(|(range, _)| range.stamp).max()
    }
}

/// A shard's heap, with all its free blocks in it.
fn heap_of<'a>(shard: &Shard, state: &'a mut ShardState, class: Class) -> &'a mut Heap {
    if class == Class::Small {
        shard.flush_recent(state);
    }
    &mut state.heaps[class]
}

/// Detaches what is picked of `holder`'s memory and safe for `user` to use, stamped for `user`.
/// With no user, that is what has finished.
pub(super) fn take_safe(
    holder: &Shard,
    class: Class,
    pick: Pick<'_>,
    user: Option<&Shard>,
) -> Result<Vec<Extent>> {
    let Some(newest) = pick.newest(holder, class) else { return Ok(Vec::new()) };
    let safe =
        || user.map_or(holder.timeline.finished(), |user| user.timeline.followed(&holder.timeline));
    if safe() < newest {
        holder.timeline.poll(newest)?;
    }
    let safe = safe();
    let mut extents = holder.state.with(|state| pick.take(&mut state.heaps[class], safe));
    for extent in &mut extents {
        let has_finished = extent.stamp <= holder.timeline.finished();
        extent.stamp = user.filter(|_| !has_finished).map_or(FINISHED, |user| user.timeline.now());
    }
    Ok(extents)
}

/// Attaches ranges that are finished, or stamped by this shard's timeline. Says if there were any.
pub(super) fn give(shard: &Shard, class: Class, extents: Vec<Extent>) -> bool {
    let any = !extents.is_empty();
    if any {
        shard.state.with(|state| extents.into_iter().for_each(|it| state.heaps[class].attach(it)));
    }
    any
}

/// Moves to `user` what is picked of `holder`'s memory and safe for it. Says if there was any.
pub(super) fn pass(holder: &Shard, class: Class, pick: Pick<'_>, user: &Shard) -> Result<bool> {
    Ok(give(user, class, take_safe(holder, class, pick, Some(user))?))
}

/// The latest moment of each timeline that a shard's lingering blocks wait for.
fn awaited_by(shard: &Shard) -> Vec<Moment> {
    let mut latest: Vec<Moment> = Vec::new();
    shard.state.with(|state| {
        for moment in state.lingering.iter().flat_map(|lingering| &lingering.until) {
            moment.merge_into(&mut latest);
        }
    });
    latest
}

impl Pool {
    /// Whether a buffer of `other` can become one of any stream of this pool.
    pub fn can_move_from(&self, other: &Pool) -> bool {
        std::ptr::eq(self, other) && self.config.reuse != Reuse::Never
    }

    /// Makes a buffer `to`'s, whose stream follows all work on it. The result is `count_gone`'s.
    pub fn move_buffer(
        &self,
        buffer: &mut General,
        len: usize,
        from: &Shard,
        to: &Shard,
    ) -> Option<Arc<Lease>> {
        // Nobody then sees the blocks in no heap.
        let _state = self.state();
        let (extents, described, last_user): (Vec<_>, _, _) = from.state.with(|state| {
            let extents = buffer.blocks.iter().map(|&id| state.heaps[buffer.class].detach(id));
            let (extents, described) = (extents.collect(), state.described.remove(&buffer.key));
            (extents, described, from.count_gone(state, len, buffer.size))
        });
        to.state.with(|state| {
            let attach = |extent| state.heaps[buffer.class].attach_in_use(extent);
            buffer.blocks = extents.into_iter().map(attach).collect();
            if let Some(mut described) = described {
                described.blocks.clone_from(&buffer.blocks);
                state.described.insert(buffer.key, described);
            }
            to.count_live(state, len, buffer.size);
        });
        last_user
    }
}

impl State {
    /// The other shards whose memory a request may take.
    pub(super) fn donors<'a>(
        &'a self,
        miss: &Miss<'a>,
    ) -> impl Iterator<Item = &'a Shard> + use<'a> {
        let (shard, may_take) =
            (&*miss.lease.shard, self.reuse != Reuse::Never || miss.is_last_resort());
        let shards = if may_take { &self.shards[..] } else { &[] };
        shards.iter().map(|other| &**other).filter(move |&other| !std::ptr::eq(other, shard))
    }

    /// All work that may still use the pool's free memory.
    pub(super) fn last_uses(&self) -> Vec<Moment> {
        let own = self.shards.iter().map(|shard| Moment::now(&shard.timeline));
        own.chain(self.shards.iter().flat_map(|shard| awaited_by(shard))).collect()
    }

    pub(super) fn take_unowned(&mut self, class: Class) -> Vec<Extent> {
        Pick::All.take(&mut self.unowned[class], FINISHED)
    }

    /// Moves a shard's finished ranges to the pool, each to the class that it was got for.
    pub(super) fn disown(
        &mut self,
        shard: &Shard,
        pick: Pick<'_>,
        mut moved: impl FnMut(Range<u64>, Class),
    ) -> Result<()> {
        for class in Class::ALL {
            for extent in take_safe(shard, class, pick, None)? {
                moved(extent.start..extent.start + extent.len, class);
                self.unowned[self.store.class_at(extent.start)].attach(extent);
            }
        }
        Ok(())
    }

    pub(super) fn free_finished_lingering(&self) -> Result<()> {
        for shard in self.shards.iter().filter(|shard| shard.has_lingering()) {
            for moment in awaited_by(shard) {
                moment.timeline.poll(moment.stamp)?;
            }
            shard.free_lingering(|moment| shard.timeline.follows(moment));
        }
        Ok(())
    }
}
