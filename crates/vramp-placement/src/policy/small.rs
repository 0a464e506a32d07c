//! Finding room for a small block: pages of its own, or a loan if there is no room for those.

use super::backing::{Attempt, Backing, Growth, grow_up_to};
use super::large::{self, Placed};
use super::stream::{ErrorOf, Need, StreamMemory, relaxed_ceiling};
use crate::heap::{Block, Extent, FreeRange, Search};
use crate::holes::Hole;
use crate::pick::Pick;
use crate::request::{Class, ReclaimLevel, Request};
use crate::sizing::{self, GRANULE, SMALL_ALLOWANCE};

/// Tries idle small memory, then new pages, then a slab from large blocks' memory.
pub fn place_small<S: StreamMemory>(stream: &mut S, need: Need) -> Attempt<Block, ErrorOf<S>> {
    let (len, level) = (need.request.span(), need.level);
    let place_with = |stream: &S, extent: Option<Extent>| {
        stream.with_heaps(|heaps, now| {
            heaps.flush_recent(now);
            let Some(extent) = extent else {
                return need.request.place(&mut heaps[Class::Small], level.search());
            };
            heaps[Class::Small].attach(extent);
            // A new range that is only just long enough must not be overlooked.
            need.request.place(&mut heaps[Class::Small], Search::Full)
        })
    };
    stream.take_unowned(Class::Small, Class::Small);
    if let Some(block) = place_with(stream, None) {
        return Ok(Some(block));
    }

    // Within the allowance a page of its own is better: streams would keep taking from each other.
    let map = stream.backing().map();
    let (small_bytes, has_pages) = (map.reserved_for(Class::Small), map.has_pages());
    let is_short = level > ReclaimLevel::Usual;
    let looks_elsewhere = is_short || small_bytes + len > SMALL_ALLOWANCE;
    if looks_elsewhere && let Some(block) = stream.place_small_in_others(need)? {
        return Ok(Some(block));
    }

    // The pages of streams that will not share them say nothing of this one's needs.
    let own_bytes =
        || stream.with_heaps(|it, _| it[Class::Small].spans().map(|it| it.size()).sum());
    let held = if stream.shares_memory() { small_bytes } else { small_bytes.min(own_bytes()) };
    let step = sizing::small_step(held);
    // Large blocks take these pages beyond the allowance, or when memory is short.
    if has_pages && looks_elsewhere {
        take_back_own_pages(stream);
        if let Some(block) = place_with(stream, None) {
            return Ok(Some(block));
        }
    }

    // One small block would keep a whole large page from the driver, so idle ones are cut anew.
    let is_wasteful = held + len > SMALL_ALLOWANCE
        && stream.backing().map().reserved() > relaxed_ceiling(stream, len) + SMALL_ALLOWANCE / 2;
    if has_pages && (is_wasteful || is_short) {
        stream.release_idle_large(step)?;
    }
    let (growth, page) = (Growth::of(Class::Small, len, need.limit), stream.backing().map().unit());
    if let Some(extent) = grow_up_to(stream.backing_mut(), growth, (step, page))? {
        return Ok(place_with(stream, Some(extent)));
    }
    let loan = match level {
        ReclaimLevel::LastResort => borrow_anywhere(stream, need)?,
        _ if has_pages => borrow_between_blocks(stream, len),
        _ => None,
    };
    let Some(block) = loan else { return Ok(None) };
    stream.backing_mut().map_mut().has_lent_to_small = true;
    let extent =
        stream.with_heaps(|it, stamp| Extent { stamp, ..it[Class::Large].detach(block.id) });
    Ok(place_with(stream, Some(extent)))
}

/// Returns to the small heap the idle parts of its pages that large blocks have taken.
fn take_back_own_pages(stream: &impl StreamMemory) {
    let map = stream.backing().map();
    let is_own = |range: &FreeRange| map.around(range.start).class == Class::Small;
    stream.with_heaps(|heaps, _| {
        for extent in Pick::Where(GRANULE, &is_own).take(&mut heaps[Class::Large], u64::MAX) {
            heaps[Class::Small].attach(extent);
        }
    });
}

/// A slab from a hole among large blocks that holds no whole page, and so is of little use to them.
fn borrow_between_blocks(stream: &impl StreamMemory, len: u64) -> Option<Block> {
    let (map, slab) = (stream.backing().map(), sizing::slab_len(len, stream.allocated()));
    stream.with_heaps(|heaps, _| {
        let heap = &mut heaps[Class::Large];
        let hole = heap
            .best_fit(len, Search::Full)
            .filter(|it| map.within(it.range()).next().is_none())?;
        Some(heap.carve(&hole, hole.start..hole.start + slab.min(hole.len / len * len)))
    })
}

/// Any of large blocks' memory, even if that keeps an idle page or segment from the driver.
fn borrow_anywhere<S: StreamMemory>(stream: &mut S, need: Need) -> Attempt<Block, ErrorOf<S>> {
    let need = Need { request: Request::unaligned(need.request.span()), ..need };
    Ok(match large::place(stream, need, false)? {
        Some(Placed::Block(block)) => Some(block),
        _ => None,
    })
}
