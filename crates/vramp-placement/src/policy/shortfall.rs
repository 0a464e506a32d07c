//! What to do when no hole holds a block: stitch holes, or grow.

use super::backing::{self, Attempt, Backing, Growth};
use super::stitch::{self, Joinable};
use super::stream::Need;
use crate::aliases::Run;
use crate::heap::Extent;
use crate::holes::Hole;
use crate::request::Class;
use crate::sizing;

pub(super) enum Outcome<A> {
    /// New memory, after which the request is tried again.
    Grown(Extent),
    /// Exactly the bytes of the block.
    Stitched(Run<A>),
}

/// A request that none of `holes` holds.
pub(super) struct Shortfall<'a, H> {
    pub holes: &'a [H],
    pub need: Need,
    pub may_stitch: bool,
    /// Up to this many reserved bytes, growing is preferred to a new alias.
    pub ceiling: u64,
}

impl<H: Hole> Shortfall<'_, H> {
    pub fn stitch_or_grow<B: Backing>(
        &self,
        backing: &mut B,
    ) -> Attempt<Outcome<B::Alias>, B::Error> {
        let (holes, request) = (self.holes, self.need.request);
        let len = request.span();
        let narrowed = |mut run: Run<_>| {
            run.narrow(run.ptr.next_multiple_of(request.align), request.size);
            Outcome::Stitched(run)
        };
        if self.may_stitch
            && let Some(run) = backing.map_mut().aliases.find(holes, len)
        {
            return Ok(Some(narrowed(run)));
        }

        // With no hole to extend, the block starts with a new page, which is aligned already.
        let starts_aligned =
            backing.map().has_pages() && request.align <= sizing::GRANULE && holes.is_empty();
        let needed = if starts_aligned { request.size } else { len };
        let in_one_piece = self.growth(backing, |hole| needed.saturating_sub(hole).max(1));
        if !self.may_stitch || !backing::may_add_alias(backing) {
            return Ok(backing.grow(in_one_piece)?.map(Outcome::Grown));
        }
        if backing.map().reserved() + in_one_piece.least <= self.ceiling
            && let Some(extent) = backing.grow(in_one_piece)?
        {
            return Ok(Some(Outcome::Grown(extent)));
        }

        let page_around = |ptr| backing.map().around(ptr).range.clone();
        let joinable = holes.iter().filter_map(|hole| Joinable::new(hole.range(), page_around));
        match stitch::plan(joinable.collect(), len) {
            Ok(pieces) => Ok(backing::join(backing, pieces)?.map(narrowed)),
            Err(missing) => {
                let to_stitch = self.growth(backing, |_| missing);
                let growth = if in_one_piece.least <= missing { in_one_piece } else { to_stitch };
                Ok(backing.grow(growth)?.map(Outcome::Grown))
            }
        }
    }

    /// Growth right behind the longest hole that has room for what is `needed` given its length.
    fn growth(&self, backing: &impl Backing, needed: impl Fn(u64) -> u64) -> Growth {
        let room_behind = |hole: &H| backing.map().vacant_from(Class::Large, hole.range().end);
        let has_room = |hole: &&H| room_behind(hole) >= needed(hole.size());
        let hole = self.holes.iter().filter(has_room).max_by_key(|hole| hole.size());
        let (at, least) = (hole.map(|hole| hole.range().end), needed(hole.map_or(0, H::size)));
        Growth { at, least, ..Growth::of(Class::Large, self.need.request.span(), self.need.limit) }
    }
}
