//! What to do when no hole holds a large block: stitch holes, or grow.

use vramp_placement::Extent;

use super::stitch::{self, Hole};
use super::{Attempt, Gap, Growth, Run, Store, Views, sizing, unless_short};
use crate::request::{Class, Request};

pub(crate) enum Remedy {
    Grown(Extent),
    /// It is narrowed to the request.
    Stitched(Run),
}

/// A request that none of `holes` holds.
pub(crate) struct Shortfall<'a, G> {
    pub holes: &'a [G],
    pub request: Request,
    pub may_stitch: bool,
    /// Up to this many reserved bytes, growing is preferred to a new view.
    pub ceiling: u64,
}

impl<G: Gap> Shortfall<'_, G> {
    pub fn remedy(&self, store: &mut Store, views: &mut Views) -> Attempt<Remedy> {
        let Self { holes, request, .. } = *self;
        let len = request.span();
        // With no hole to extend, the block starts with a new page, which is aligned already.
        let starts_aligned =
            store.has_pages() && request.align <= sizing::GRANULE && holes.is_empty();
        let needed = if starts_aligned { request.size } else { len };
        let in_one_piece = self.growth(store, |hole| needed.saturating_sub(hole).max(1));
        if !self.may_stitch {
            return Ok(store.grow(in_one_piece)?.map(Remedy::Grown));
        }
        let narrowed = |mut run: Run| {
            run.narrow(run.ptr.next_multiple_of(request.align), request.size);
            Remedy::Stitched(run)
        };
        if let Some(run) = views.find(holes, len) {
            return Ok(Some(narrowed(run)));
        }
        if views.are_full() {
            return Ok(store.grow(in_one_piece)?.map(Remedy::Grown));
        }
        if store.reserved() + in_one_piece.least <= self.ceiling
            && let Some(extent) = store.grow(in_one_piece)?
        {
            return Ok(Some(Remedy::Grown(extent)));
        }
        let joinable = |hole: &G| Hole::new(hole.range(), |ptr| store.home_around(ptr));
        match stitch::plan(holes.iter().filter_map(joinable).collect(), len) {
            Ok(pieces) => Ok(unless_short(views.create(store, pieces))?.map(narrowed)),
            Err(missing) => {
                let to_stitch = self.growth(store, |_| missing);
                let growth = if in_one_piece.least <= missing { in_one_piece } else { to_stitch };
                Ok(store.grow(growth)?.map(Remedy::Grown))
            }
        }
    }

    /// Growth right behind the longest hole that has room for what is `needed` given its length.
    fn growth(&self, store: &Store, needed: impl Fn(u64) -> u64) -> Growth {
        let has_room = |hole: &&G| store.room_from(hole.range().end) >= needed(hole.size());
        let hole = self.holes.iter().filter(has_room).max_by_key(|hole| hole.size());
        let (at, least) = (hole.map(|hole| hole.range().end), needed(hole.map_or(0, G::size)));
        Growth { class: Class::Large, at, least, request: self.request.span() }
    }
}
