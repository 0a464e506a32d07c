//! Finding room for a large block: gather idle memory, then stitch or grow.

use vramp_placement::{Block, Extent, FreeRange};

use super::exchange::{Pick, give, take_finished};
use super::holes::Holes;
use super::stitch::{self, Hole};
use super::store::{Growth, unless_short};
use super::views::Run;
use super::{Attempt, Effort, Placement, State, sizing};
use crate::request::{Class, MIB, Request};
use crate::shard::Shard;

/// What to do when no hole fits.
enum Remedy {
    Grown(Extent),
    Stitched(Run),
}

/// Whether a block may be made of several holes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stitching {
    Allowed,
    Never,
}

impl State {
    pub(super) fn place_large(
        &mut self,
        shard: &Shard,
        request: Request,
        effort: Effort,
        stitching: Stitching,
    ) -> Attempt<Placement> {
        give(shard, Class::Large, self.take_unowned(Class::Large));
        if let Some(block) = self.place_in_idle(shard, request)? {
            return Ok(Some(Placement::Block(block)));
        }
        self.reclaim_from_small(shard, effort)?;
        self.stitch_or_grow(shard, request, effort, stitching)
    }

    /// Places the request in the shard's own memory, or with the finished memory of others.
    fn place_in_idle(&mut self, shard: &Shard, request: Request) -> Attempt<Block> {
        let place = || shard.state.with(|state| request.place(&mut state.heaps[Class::Large]));
        let was_out_of_turn = shard.state.with(|state| std::mem::take(&mut state.out_of_turn));
        if !was_out_of_turn && let Some(block) = place() {
            return Ok(Some(block));
        }
        let now = self.placed();
        if self.turns.is_turn_of(shard.stream, now) {
            self.turns.note_taking(shard.stream, now);
            for other in self.others(shard) {
                other.state.with(|state| state.out_of_turn = true);
                give(shard, Class::Large, take_finished(other, Class::Large, Pick::All)?);
            }
            return Ok(place());
        }
        if was_out_of_turn && let Some(block) = place() {
            return Ok(Some(block));
        }
        for pick in [Pick::BestFit(request.span()), Pick::All] {
            for other in self.shards.iter().filter(|other| other.stream != shard.stream) {
                let extents = take_finished(other, Class::Large, pick)?;
                if !extents.is_empty() {
                    self.turns.note_taking(shard.stream, now);
                    give(shard, Class::Large, extents);
                    if let Some(block) = place() {
                        return Ok(Some(block));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Takes back what small blocks have borrowed, and their own pages if many of those are idle.
    fn reclaim_from_small(&mut self, shard: &Shard, effort: Effort) -> gpu_sys::Result<()> {
        let has_surplus = self.store.reserved_for(Class::Small) > sizing::SMALL_ALLOWANCE
            && self.idle_small_bytes() > sizing::SMALL_ALLOWANCE;
        let is_borrowed = |range: &FreeRange| self.store.class_at(range.start) == Class::Large;
        let pick = match effort {
            Effort::Utmost => Pick::MOVABLE,
            Effort::Usual if has_surplus => {
                Pick::Where { min_len: sizing::SMALL_STEP, wanted: &|_| true }
            }
            Effort::Usual if self.lent_to_small => {
                Pick::Where { min_len: MIB, wanted: &is_borrowed }
            }
            Effort::Usual => return Ok(()),
        };
        for holder in &self.shards {
            let extents = match std::ptr::eq(&**holder, shard) {
                true => pick.take_own(shard, Class::Small),
                false => take_finished(holder, Class::Small, pick)?,
            };
            give(shard, Class::Large, extents);
        }
        if has_surplus || effort == Effort::Utmost {
            give(shard, Class::Large, self.take_unowned(Class::Small));
        }
        Ok(())
    }

    fn idle_small_bytes(&self) -> u64 {
        let idle = |shard: &Shard| {
            shard.state.with(|state| state.heaps[Class::Small].free_len() + state.recent.bytes())
        };
        self.unowned[Class::Small].free_len() + self.shards.iter().map(|it| idle(it)).sum::<u64>()
    }

    fn stitch_or_grow(
        &mut self,
        shard: &Shard,
        request: Request,
        effort: Effort,
        stitching: Stitching,
    ) -> Attempt<Placement> {
        let (mut holes, mut grown) = (Holes::default(), None);
        let outcome = loop {
            let block = shard.state.with(|state| {
                let heap = &mut state.heaps[Class::Large];
                holes.put_back(heap);
                grown.take().into_iter().for_each(|extent| heap.attach(extent));
                request.place(heap).or_else(|| {
                    holes = Holes::claim(heap, request.span(), effort);
                    None
                })
            });
            if let Some(block) = block {
                return Ok(Some(Placement::Block(block)));
            }
            match self.remedy(&holes, request.span(), stitching) {
                Ok(Some(Remedy::Grown(extent))) => grown = Some(extent),
                Ok(Some(Remedy::Stitched(run))) => break Ok(Some(run)),
                Ok(None) => break Ok(None),
                Err(error) => break Err(error),
            }
        };
        shard.state.with(|state| {
            let heap = &mut state.heaps[Class::Large];
            let Ok(Some(mut run)) = outcome else {
                holes.put_back(heap);
                return outcome.map(|_| None);
            };
            run.narrow(run.ptr.next_multiple_of(request.align), request.size);
            let blocks = holes.carve(heap, run.pieces);
            Ok(Some(Placement::Stitched { ptr: run.ptr, blocks, view: run.view }))
        })
    }

    fn remedy(&mut self, holes: &Holes, len: u64, stitching: Stitching) -> Attempt<Remedy> {
        let in_one_piece = self.growth(holes, len, |hole| len.saturating_sub(hole).max(1));
        if stitching == Stitching::Never || !self.store.has_pages() {
            return Ok(self.store.grow(in_one_piece)?.map(Remedy::Grown));
        }
        if let Some(run) = self.views.find(holes, len) {
            return Ok(Some(Remedy::Stitched(run)));
        }
        let ceiling = sizing::relaxed_ceiling(self.demand.max(self.allocated() + len));
        if self.store.reserved() + in_one_piece.least <= ceiling
            && let Some(extent) = self.store.grow(in_one_piece)?
        {
            return Ok(Some(Remedy::Grown(extent)));
        }
        let joinable =
            |hole: &FreeRange| Hole::new(hole.start..hole.end(), |ptr| self.store.home_around(ptr));
        match stitch::plan(holes.iter().filter_map(joinable).collect(), len) {
            Ok(pieces) => {
                Ok(unless_short(self.views.create(&self.store, pieces))?.map(Remedy::Stitched))
            }
            Err(missing) => {
                let to_stitch = self.growth(holes, len, |_| missing);
                let growth = if in_one_piece.least <= missing { in_one_piece } else { to_stitch };
                Ok(self.store.grow(growth)?.map(Remedy::Grown))
            }
        }
    }

    /// Growth right behind the longest hole that has room for what is `needed` given its length.
    fn growth(&self, holes: &Holes, request: u64, needed: impl Fn(u64) -> u64) -> Growth {
        let has_room = |hole: &&FreeRange| self.store.room_from(hole.end()) >= needed(hole.len);
        let hole = holes.iter().filter(has_room).max_by_key(|hole| hole.len);
        let least = needed(hole.map_or(0, |hole| hole.len));
        Growth { class: Class::Large, at: hole.map(FreeRange::end), least, request }
    }
}
