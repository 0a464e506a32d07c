//! Passing free memory between streams, once that is safe.

use std::sync::Arc;

use gpu_sys::Result;
use vramp_placement::{Extent, FreeRange, Heap};

use super::{State, sizing};
use crate::request::Class;
use crate::shard::{Shard, ShardState};
use crate::timeline::{FINISHED, Moment, Timeline};

/// Which free ranges to take from a heap.
#[derive(Clone, Copy)]
pub(super) enum Pick<'a> {
    All,
    /// The shortest of at least this length.
    BestFit(u64),
    Where {
        min_len: u64,
        wanted: &'a dyn Fn(&FreeRange) -> bool,
    },
}

impl Pick<'_> {
    /// All that could be part of an idle page. Scraps between live blocks are better left to
    /// merge with those.
    pub const MOVABLE: Self = Self::Where {
        min_len: 0,
        wanted: &|range| range.at_edge || range.len >= sizing::SMALL_STEP,
    };

    fn ranges(self, heap: &Heap, max_stamp: u64) -> Vec<FreeRange> {
        let from =
            |min_len| heap.free_ranges(min_len).filter(move |range| range.stamp <= max_stamp);
        match self {
            Self::All => from(0).collect(),
            Self::BestFit(len) => from(len).min_by_key(|range| range.len).into_iter().collect(),
            Self::Where { min_len, wanted } => from(min_len).filter(wanted).collect(),
        }
    }

    /// Detaches the picked ranges with stamps up to `max_stamp`. They keep their stamps.
    pub fn take(self, heap: &mut Heap, max_stamp: u64) -> Vec<Extent> {
        let ranges = self.ranges(heap, max_stamp);
        let detach = |range: FreeRange| {
            heap.claim(range.id);
            Extent { stamp: range.stamp, ..heap.detach(range.id) }
        };
        ranges.into_iter().map(detach).collect()
    }

    /// Detaches ranges for further use on the same stream.
    pub fn take_own(self, shard: &Shard, class: Class) -> Vec<Extent> {
        shard.state.with(|state| self.take(heap_of(shard, state, class), u64::MAX))
    }

    /// The highest stamp among the picked ranges, if there are any.
    pub fn newest(self, shard: &Shard, class: Class) -> Option<u64> {
        let ranges = shard.state.with(|state| self.ranges(heap_of(shard, state, class), u64::MAX));
        ranges.iter().map(|range| range.stamp).max()
    }
}

/// A shard's heap, with all its free blocks in it.
fn heap_of<'a>(shard: &Shard, state: &'a mut ShardState, class: Class) -> &'a mut Heap {
    if class == Class::Small {
        shard.flush_recent(state);
    }
    &mut state.heaps[class]
}

/// Detaches those of the picked ranges whose work has finished.
pub(super) fn take_finished(shard: &Shard, class: Class, pick: Pick<'_>) -> Result<Vec<Extent>> {
    let Some(newest) = pick.newest(shard, class) else { return Ok(Vec::new()) };
    shard.timeline.poll(newest)?;
    let finished = shard.timeline.finished();
    let mut extents = shard.state.with(|state| pick.take(&mut state.heaps[class], finished));
    extents.iter_mut().for_each(|extent| extent.stamp = FINISHED);
    Ok(extents)
}

/// Attaches ranges that are finished, or stamped by this shard's timeline.
pub(super) fn give(shard: &Shard, class: Class, extents: Vec<Extent>) {
    if !extents.is_empty() {
        shard.state.with(|state| extents.into_iter().for_each(|it| state.heaps[class].attach(it)));
    }
}

/// The latest moment of each timeline among `moments`.
pub(super) fn latest<'a>(moments: impl Iterator<Item = &'a Moment>) -> Vec<Moment> {
    let mut latest: Vec<Moment> = Vec::new();
    for moment in moments {
        match latest.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &moment.timeline)) {
            Some(known) => known.stamp = known.stamp.max(moment.stamp),
            None => latest.push(moment.clone()),
        }
    }
    latest
}

/// The moments that a shard's lingering blocks wait for.
pub(super) fn awaited_by(shard: &Shard) -> Vec<Moment> {
    shard.state.with(|state| latest(state.lingering.iter().flat_map(|it| &it.until)))
}

impl State {
    pub(super) fn others(&self, shard: &Shard) -> impl Iterator<Item = &Shard> {
        self.shards.iter().map(|other| &**other).filter(move |&other| !std::ptr::eq(other, shard))
    }

    /// The timelines of all work that may still use the pool's free memory.
    pub(super) fn timelines(&self) -> Vec<Arc<Timeline>> {
        let own = self.shards.iter().map(|shard| shard.timeline.clone());
        let awaited = self.shards.iter().flat_map(|shard| awaited_by(shard));
        own.chain(awaited.map(|moment| moment.timeline)).collect()
    }

    pub(super) fn take_unowned(&mut self, class: Class) -> Vec<Extent> {
        Pick::All.take(&mut self.unowned[class], FINISHED)
    }

    /// Moves a shard's finished ranges to the pool, each to the class that it was got for.
    pub(super) fn disown(&mut self, shard: &Shard, pick: Pick<'_>) -> Result<()> {
        for class in Class::ALL {
            for extent in take_finished(shard, class, pick)? {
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
            shard.free_lingering(|moment| moment.timeline.finished() >= moment.stamp);
        }
        Ok(())
    }

    /// Empties the shards that have no user left, and forgets them once their work has finished.
    pub(super) fn retire_closed_shards(&mut self) -> Result<()> {
        for index in (0..self.shards.len()).rev() {
            if !self.shards[index].timeline.is_closed() {
                continue;
            }
            let shard = self.shards[index].clone();
            self.disown(&shard, Pick::All)?;
            let is_empty = |heap: &Heap| heap.spans().next().is_none();
            // Its work may have been on memory that now waits in another shard.
            if shard.state.with(|state| state.heaps.0.iter().all(is_empty))
                && shard.timeline.poll(shard.timeline.now())?
            {
                self.note_peaks_of(&shard);
                self.placed_by_retired += shard.placed();
                self.shards.remove(index);
            }
        }
        Ok(())
    }
}
