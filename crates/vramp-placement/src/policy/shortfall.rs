//! What to do when no hole holds a block: stitch holes, or grow.

use super::backing::{self, Attempt, Backing, Growth, Recurrence};
use super::stitch::{self, Plan};
use super::stream::Need;
use crate::alias_budget::Candidate;
use crate::aliases::Run;
use crate::heap::{Extent, Heap};
use crate::holes::Hole;
use crate::request::{Class, Request};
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
    pub recurrence: Recurrence,
    /// Set if the stream does not share the pool's memory.
    pub own_run: Option<OwnRun>,
}

/// The pages of a stream that keeps its memory.
#[derive(Clone, Copy)]
pub(super) struct OwnRun {
    pub bytes: u64,
    /// Where new ones go that lengthen no hole, if not at the lowest vacant address.
    pub next: Option<u64>,
}

/// The bytes of the block, if an alias already joins enough of `holes`.
pub(super) fn find_alias<B: Backing>(
    backing: &mut B,
    holes: &[impl Hole],
    request: Request,
) -> Option<Run<B::Alias>> {
    backing.map_mut().aliases.find(holes, request.span()).map(|run| narrowed(run, request))
}

/// Tells the budget of a miss in a pool that has placed so many blocks, and says whether the program
/// repeats its size. `is_live` is what [`has_block_of`] says.
pub(super) fn note_miss(
    backing: &mut impl Backing,
    (size, allocations): (u64, u64),
    is_live: bool,
) -> Recurrence {
    let map = backing.map_mut();
    let placed = allocations.saturating_sub(map.allocations_at_miss);
    map.allocations_at_miss += placed;
    map.trim_loop.note_miss(placed);
    let is_same_as_last = map.alias_budget.note_miss(size, placed, map.count() as u64);
    if is_same_as_last || is_live { Recurrence::RecurringSize } else { Recurrence::OddSize }
}

/// A hit leaves no record, so the sign of a size that recurs is a live block of that size. The tensors
/// of a loop come in such sets: an activation for each layer, or a value and its gradient.
pub(super) fn has_block_of(heap: &Heap, size: u64) -> bool {
    // Looking at this many takes less time than the driver does for one page.
    const BLOCKS_TO_COMPARE: usize = 4096;
    heap.blocks().take(BLOCKS_TO_COMPARE).any(|(_, block)| block.size() == size)
}

pub(super) fn narrowed<A>(mut run: Run<A>, request: Request) -> Run<A> {
    run.narrow(run.ptr.next_multiple_of(request.align), request.size);
    run
}

impl<H: Hole> Shortfall<'_, H> {
    pub fn stitch_or_grow<B: Backing>(
        &self,
        backing: &mut B,
    ) -> Attempt<Outcome<B::Alias>, B::Error> {
        let (holes, request) = (self.holes, self.need.request);
        let len = request.span();
        // With no hole to extend, the block starts with a new page, which is aligned already.
        let starts_aligned =
            backing.map().has_pages() && request.align <= sizing::GRANULE && holes.is_empty();
        let needed = if starts_aligned { request.size } else { len };
        let in_one_piece = self.growth(backing, |hole| needed.saturating_sub(hole).max(1));
        if !self.may_stitch || !backing::may_add_alias(backing) {
            return Ok(backing.grow(in_one_piece)?.map(Outcome::Grown));
        }
        if backing.map().reserved() + in_one_piece.least <= self.ceiling
            && let Some(extent) = backing.grow(Growth { pool_is_full: true, ..in_one_piece })?
        {
            return Ok(Some(Outcome::Grown(extent)));
        }

        let page_around = |ptr| backing.map().around(ptr).range.clone();
        let Plan { pieces, pages, missing } =
            stitch::plan(holes.iter().map(H::range), len, page_around);
        if missing >= in_one_piece.least {
            return Ok(backing.grow(in_one_piece)?.map(Outcome::Grown));
        }
        let alias = Candidate {
            len,
            pages: pages + missing.div_ceil(sizing::MAX_PAGE),
            saved: in_one_piece.least - missing,
            reserved: in_one_piece.usable_bytes(backing),
            size_recurs: self.recurrence != Recurrence::OddSize,
        };
        if self.recurrence != Recurrence::Captured
            && !is_worth_making(backing, alias, in_one_piece.least, self.ceiling)?
            && let Some(extent) = backing.grow(in_one_piece)?
        {
            return Ok(Some(Outcome::Grown(extent)));
        }
        if missing > 0 {
            return Ok(backing.grow(self.growth(backing, |_| missing))?.map(Outcome::Grown));
        }
        let Some(run) = backing::join(backing, pieces)? else { return Ok(None) };
        backing.map_mut().alias_budget.pay_for(alias);
        Ok(Some(Outcome::Stitched(narrowed(run, request))))
    }

    /// Growth right behind the longest hole that has room for what is `needed` given its length.
    fn growth(&self, backing: &impl Backing, needed: impl Fn(u64) -> u64) -> Growth {
        let room_behind = |hole: &H| backing.map().vacant_from(Class::Large, hole.range().end);
        let has_room = |hole: &&H| room_behind(hole) >= needed(hole.size());
        let hole = self.holes.iter().filter(has_room).max_by_key(|hole| hole.size());
        let (at, least) = (
            hole.map(|hole| hole.range().end).or(self.own_run.and_then(|it| it.next)),
            needed(hole.map_or(0, H::size)),
        );
        let anywhere = Growth::of(Class::Large, self.need.request.span(), self.need.limit);
        let own_bytes = self.own_run.map(|it| it.bytes);
        Growth { at, least, own_bytes, recurrence: self.recurrence, ..anywhere }
    }
}

/// Whether to make `alias`, rather than grow by `bytes`.
fn is_worth_making<B: Backing>(
    backing: &B,
    alias: Candidate,
    bytes: u64,
    ceiling: u64,
) -> Result<bool, B::Error> {
    let map = backing.map();
    if map.alias_budget.allows(alias)
        && !map.trim_loop.prefers_growth_to(map.reserved() + bytes, ceiling)
    {
        return Ok(true);
    }
    Ok(sizing::is_short(backing.likely_room(bytes)?.saturating_sub(bytes), backing.capacity()))
}
