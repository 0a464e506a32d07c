//! Passing free memory between streams, once that is safe.

use std::ops::Range;

use gpu_sys::Result;
use gpu_sys::sync::{FINISHED, SyncPoint};
use vramp_placement::{Class, Extent, Pick};

use super::miss::Miss;
use super::{Pool, State};
use crate::config::Reuse;
use crate::placement::Pieces;
use crate::shard::{AnyLease, Described, Shard, ShardState, SharedShard};

/// The highest stamp among the picked ranges of a shard, if there are any.
pub(super) fn newest(shard: &Shard, class: Class, pick: Pick<'_>) -> Option<u64> {
    let newest = |state: &mut ShardState| pick.newest(&state.heaps[class]);
    if class == Class::Small { shard.with_flushed(newest) } else { shard.state.with(newest) }
}

/// Detaches what is picked of `holder`'s memory and safe for `user` to use, stamped for `user`.
/// With no user, that is what has finished.
pub(super) fn take_safe(
    holder: &Shard,
    class: Class,
    pick: Pick<'_>,
    user: Option<&Shard>,
) -> Result<Vec<Extent>> {
    let Some(newest) = newest(holder, class, pick) else { return Ok(Vec::new()) };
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
        shard.state.with(|state| {
            extents.into_iter().for_each(|it| state.heaps[class].attach(it));
            shard.mark_dirty(state);
        });
    }
    any
}

/// Moves to `user` what is picked of `holder`'s memory and safe for it. Says if there was any.
pub(super) fn pass(holder: &Shard, class: Class, pick: Pick<'_>, user: &Shard) -> Result<bool> {
    Ok(give(user, class, take_safe(holder, class, pick, Some(user))?))
}

/// All work that may still use the free memory of `shards`.
pub(super) fn last_uses(shards: &[SharedShard]) -> Vec<SyncPoint> {
    let own = shards.iter().map(|shard| SyncPoint::now(&shard.timeline));
    own.chain(shards.iter().flat_map(|shard| shard.awaited())).collect()
}

impl Pool {
    /// Whether a buffer of `other` can become one of any stream of this pool.
    pub(crate) fn can_move_from(&self, other: &Pool) -> bool {
        std::ptr::eq(self, other) && self.config.reuse != Reuse::Never
    }

    /// Makes a buffer `to`'s, whose stream follows all work on it. The result is `count_gone`'s.
    pub(crate) fn move_buffer(
        &self,
        buffer: &mut Pieces,
        len: usize,
        from: &Shard,
        to: &Shard,
    ) -> Option<AnyLease> {
        // Nobody then sees the blocks in no heap.
        let _state = self.state();
        let lists = [(buffer.class, &mut buffer.blocks), (Class::Spilled, &mut buffer.spilled)];
        let (extents, described, last_user) = from.state.with(|state| {
            let extents = lists.each_ref().map(|(class, blocks)| {
                Vec::from_iter(blocks.iter().map(|&id| state.heaps[*class].detach(id)))
            });
            from.spilled.sub_locked(buffer.spilled_bytes);
            // A hole beside the blocks may now share a page with the other shard.
            from.mark_dirty(state);
            (extents, state.described.remove(&buffer.key), from.count_gone(state, len, buffer.size))
        });
        to.state.with(|state| {
            let [blocks, spilled] = lists;
            let mut attach = |(class, ids): (Class, &mut Vec<_>), extents: Vec<_>| {
                *ids = extents.into_iter().map(|it| state.heaps[class].attach_in_use(it)).collect();
                ids.clone()
            };
            let [on_device, on_host] = extents;
            let (blocks, spilled) = (attach(blocks, on_device), attach(spilled, on_host));
            state
                .described
                .extend(described.map(|it| (buffer.key, Described { blocks, spilled, ..it })));
            to.spilled.add_locked(buffer.spilled_bytes);
            to.count_live(state, len, buffer.size);
        });
        last_user
    }
}

impl State {
    /// Runs a search for room. If the miss is short of memory, every shard with freed memory is in view.
    pub(super) fn search<T>(&mut self, miss: &Miss<'_>, body: impl FnOnce(&mut Self) -> T) -> T {
        if miss.is_short() && !self.sweeps.is_sweeping() {
            self.sweeps.look_only_at(self.shards.with_freed_memory());
        }
        let outcome = body(self);
        self.sweeps.end_search();
        outcome
    }

    /// The shards that the present miss looks at.
    pub(super) fn shards_in_view(&self) -> &[SharedShard] {
        if self.sweeps.is_sweeping() { &self.shards } else { self.sweeps.view() }
    }

    /// The other shards whose memory a request may take.
    pub(super) fn donors<'a>(
        &'a self,
        miss: &Miss<'a>,
    ) -> impl Iterator<Item = &'a Shard> + use<'a> {
        let (shard, may_take): (&Shard, _) =
            (miss.shard, self.reuse != Reuse::Never || miss.is_last_resort());
        let shards = if may_take { self.shards_in_view() } else { &[] };
        shards.iter().map(|other| &***other).filter(move |&other| !std::ptr::eq(other, shard))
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
                let got_for = self.pages().around(extent.start).class;
                self.unowned[got_for].attach(extent);
            }
        }
        Ok(())
    }
}

pub(super) fn free_finished_pending(shards: &[SharedShard]) -> Result<()> {
    for shard in shards.iter().filter(|shard| shard.has_pending()) {
        for point in shard.awaited() {
            point.is_done()?;
        }
        shard.free_passed();
    }
    Ok(())
}
