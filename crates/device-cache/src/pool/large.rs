//! Finding room for a large block when no idle range holds it: stitch holes, or grow.

use vramp_placement::{Block, Extent, FreeRange, Search};

use super::holes::Holes;
use super::stitch::{self, Hole};
use super::store::{Growth, unless_short};
use super::views::Run;
use super::{Attempt, Miss, State, sizing};
use crate::holding::Holding;
use crate::request::{Class, Request};

enum Remedy {
    Grown(Extent),
    Stitched(Run),
}

impl State {
    pub(crate) fn place_large(&mut self, miss: &Miss<'_>) -> Attempt<Holding> {
        match self.place_in_idle(miss)? {
            Some(block) => Ok(Some(Holding::block(block))),
            None => self.stitch_or_grow(miss, self.store.has_pages()),
        }
    }

    pub(super) fn place_in_one_piece(&mut self, miss: &Miss<'_>) -> Attempt<Block> {
        match self.place_in_idle(miss)? {
            Some(block) => Ok(Some(block)),
            None => Ok(self
                .stitch_or_grow(miss, false)?
                .map(|it| Block { id: it.block, start: it.ptr })),
        }
    }

    /// Up to how many reserved bytes the pool may grow freely for a request of `len`.
    pub(super) fn relaxed_ceiling(&self, len: u64) -> u64 {
        let demand = self.demand.max(self.allocated() + len);
        sizing::relaxed_ceiling(demand, self.store.outstanding() as u64, self.views.pages_moved)
    }

    fn stitch_or_grow(&mut self, miss: &Miss<'_>, may_stitch: bool) -> Attempt<Holding> {
        let (shard, request) = (miss.shard(), miss.request);
        let (mut holes, mut grown) = (Holes::default(), None);
        let outcome = loop {
            let block = shard.state.with(|state| {
                let heap = &mut state.heaps[Class::Large];
                holes.put_back(heap);
                grown.take().into_iter().for_each(|extent| heap.attach(extent));
                request.place(heap, Search::Full).or_else(|| {
                    holes = Holes::claim(heap, request.span(), miss.effort);
                    None
                })
            });
            if let Some(block) = block {
                return Ok(Some(Holding::block(block)));
            }
            match self.remedy(&holes, request, may_stitch) {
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
            Ok(Some(Holding::stitched(
                run.ptr,
                request.size,
                holes.carve(heap, run.pieces),
                run.view,
            )))
        })
    }

    fn remedy(&mut self, holes: &Holes, request: Request, may_stitch: bool) -> Attempt<Remedy> {
        let len = request.span();
        // With no hole to extend, the block starts with a new page, which is aligned already.
        let starts_aligned = self.store.has_pages()
            && request.align <= sizing::SMALL_STEP
            && holes.iter().next().is_none();
        let needed = if starts_aligned { request.size } else { len };
        let in_one_piece = self.growth(holes, len, |hole| needed.saturating_sub(hole).max(1));
        if !may_stitch {
            return Ok(self.store.grow(in_one_piece)?.map(Remedy::Grown));
        }
        if let Some(run) = self.views.find(holes, len) {
            return Ok(Some(Remedy::Stitched(run)));
        }
        if self.store.reserved() + in_one_piece.least <= self.relaxed_ceiling(len)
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
