//! Finding room for a large block.

use std::ops::Range;

use super::backing::{Attempt, Backing};
use super::shortfall::{Outcome, OwnRun, Shortfall, find_alias, has_block_of, note_miss};
use super::stream::{ErrorOf, Need, StreamMemory, relaxed_ceiling};
use crate::heap::{Block, BlockId, FreeRange, Search};
use crate::holes::{ClaimedHoles, Hole};
use crate::page_map::Location;
use crate::pick::Pick;
use crate::request::{Class, MIB, ReclaimLevel};
use crate::sizing::{GRANULE, SMALL_ALLOWANCE};

/// Beyond this many gaps among a pool's pages, a stream's new run is not kept apart from the others.
const GAPS_TO_SEARCH: usize = 256;

/// Where a large block is.
#[derive(Debug)]
pub enum Placed<A> {
    /// In one range of the large heap.
    Block(Block),
    /// In several, which an alias shows side by side.
    Stitched {
        /// Its first address in the alias.
        ptr: u64,
        /// Its pieces in the large heap.
        blocks: Vec<BlockId>,
        /// The alias's [data](crate::Alias::data).
        alias: A,
    },
}

type PlacedBy<S> = Placed<<<S as StreamMemory>::Backing as Backing>::Alias>;

/// Tries idle memory, then an alias that exists, then a new alias or new pages.
pub fn place_large<S: StreamMemory>(
    stream: &mut S,
    need: Need,
) -> Attempt<PlacedBy<S>, ErrorOf<S>> {
    let may_stitch = stream.backing().map().has_pages();
    place(stream, need, may_stitch)
}

pub(super) fn place<S: StreamMemory>(
    stream: &mut S,
    need: Need,
    may_stitch: bool,
) -> Attempt<PlacedBy<S>, ErrorOf<S>> {
    stream.take_unowned(Class::Large, Class::Large);
    if let Some(block) = stream.place_large_in_idle(need)? {
        return Ok(Some(Placed::Block(block)));
    }
    reclaim_from_small(stream, need.level)?;
    match stream.place_large_by_waiting(need)? {
        Some(block) => Ok(Some(Placed::Block(block))),
        None if is_hopeless(stream, need.request.size) => Ok(None),
        None => stitch_or_grow(stream, need, may_stitch),
    }
}

/// Takes back what small blocks have borrowed, and their own pages if many of those are idle.
pub(super) fn reclaim_from_small<S: StreamMemory>(
    stream: &mut S,
    level: ReclaimLevel,
) -> Result<(), ErrorOf<S>> {
    let has_surplus = stream.backing().map().reserved_for(Class::Small) > SMALL_ALLOWANCE
        && stream.idle_small_bytes() > SMALL_ALLOWANCE;
    if level >= ReclaimLevel::Thorough || has_surplus {
        let pick = if level == ReclaimLevel::Usual {
            Pick::Where(GRANULE, &|_| true)
        } else {
            Pick::Movable
        };
        stream.take_from_small(pick)?;
        stream.take_unowned(Class::Small, Class::Large);
    } else if stream.backing().map().has_lent_to_small {
        let map = stream.backing().map();
        let is_borrowed = |range: &FreeRange| map.around(range.start).class == Class::Large;
        stream.take_from_small(Pick::Where(MIB, &is_borrowed))?;
    }
    Ok(())
}

/// Whether new pages, idle pages and the parts of two more cannot add up to `len` bytes. It spares a
/// refusal the search through all short holes.
fn is_hopeless(stream: &impl StreamMemory, len: u64) -> bool {
    let map = stream.backing().map();
    let mut missing =
        len.saturating_sub(stream.backing().room_within_limits() + map.holds_a_page());
    if missing == 0 || !map.has_pages() {
        return false;
    }
    let is_still_missing = |hole: FreeRange| {
        missing = missing.saturating_sub(map.bytes_within(hole.range(), Location::Device));
        missing > 0
    };
    stream.with_heaps(|heaps, _| heaps[Class::Large].free_ranges(GRANULE).all(is_still_missing))
}

fn stitch_or_grow<S: StreamMemory>(
    stream: &mut S,
    need: Need,
    may_stitch: bool,
) -> Attempt<PlacedBy<S>, ErrorOf<S>> {
    let (request, mut holes, mut grown) = (need.request, ClaimedHoles::default(), None);
    let mut recurrence = None;
    let outcome = loop {
        let block = stream.with_heaps(|heaps, _| {
            let heap = &mut heaps[Class::Large];
            holes.put_back(heap);
            if let Some(extent) = grown.take() {
                heap.attach(extent);
            }
            request.place(heap, Search::Full).or_else(|| {
                holes = ClaimedHoles::claim(heap, request.span(), need.level);
                None
            })
        });
        if let Some(block) = block {
            return Ok(Some(Placed::Block(block)));
        }
        if may_stitch && let Some(run) = find_alias(stream.backing_mut(), holes.as_slice(), request)
        {
            break Ok(Some(run));
        }
        let ceiling = relaxed_ceiling(stream, request.span());
        let recurrence = *recurrence.get_or_insert_with(|| {
            let is_live = stream.with_heaps(|it, _| has_block_of(&it[Class::Large], request.size));
            let miss = (request.size, stream.allocations());
            note_miss(stream.backing_mut(), miss, is_live)
        });
        let own_run = match own_run_of(stream, request.span()) {
            Ok(run) => run,
            Err(error) => break Err(error),
        };
        let shortfall =
            Shortfall { holes: holes.as_slice(), need, may_stitch, ceiling, recurrence, own_run };
        match shortfall.stitch_or_grow(stream.backing_mut()) {
            Ok(Some(Outcome::Grown(extent))) => grown = Some(extent),
            Ok(Some(Outcome::Stitched(run))) => break Ok(Some(run)),
            Ok(None) => break Ok(None),
            Err(error) => break Err(error),
        }
    };
    stream.with_heaps(|heaps, _| {
        let Ok(Some(run)) = outcome else {
            holes.put_back(&mut heaps[Class::Large]);
            return outcome.map(|_| None);
        };
        let blocks = holes.carve(&mut heaps[Class::Large], run.pieces);
        Ok(Some(Placed::Stitched { ptr: run.ptr, blocks, alias: run.alias }))
    })
}

/// A stream that keeps its memory puts `len` bytes of new pages behind its own, or where no page is
/// near. Behind another stream's they would keep that from lengthening its last hole.
fn own_run_of<S: StreamMemory>(stream: &mut S, len: u64) -> Attempt<OwnRun, ErrorOf<S>> {
    let map = stream.backing().map();
    if stream.shares_memory() || !map.has_pages() {
        return Ok(None);
    }
    let own = stream.with_heaps(|heaps, _| Vec::from_iter(heaps[Class::Large].spans()));
    let (len, bytes) = (len.next_multiple_of(map.unit()), own.iter().map(Hole::size).sum());
    let has_room = |&end: &u64| map.vacant_from(Class::Large, end) >= len;
    let mut next = own.iter().map(|span| span.end).find(has_room);
    if next.is_none() && map.vacant[Class::Large].len() < GAPS_TO_SEARCH {
        let is_apart = |gap: &&Range<u64>| gap.size() >= len && !map.has_page_ending_at(gap.start);
        next = match map.vacant[Class::Large].iter().find(is_apart) {
            Some(gap) => Some(gap.start),
            None => stream.backing_mut().reserve_addresses(Class::Large, len, bytes)?,
        };
    }
    Ok(Some(OwnRun { bytes, next }))
}
