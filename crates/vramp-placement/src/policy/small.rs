//! Finding room for a small block: pages of its own, or a loan if there is no room for those.

use super::backing::{Attempt, Backing, Growth, grow_up_to};
use super::large::{self, Placed};
use super::stream::{ErrorOf, Need, StreamMemory, relaxed_ceiling};
use crate::heap::{Block, Extent, FreeRange, Search};
use crate::holes::Hole;
use crate::pick::Pick;
use crate::request::{Class, MIB, ReclaimLevel, Request};
use crate::sizing::{self, SMALL_ALLOWANCE};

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
    if (level >= ReclaimLevel::Thorough || small_bytes + len > SMALL_ALLOWANCE)
        && let Some(block) = stream.place_small_in_others(need)?
    {
        return Ok(Some(block));
    }

    // The pages of streams that will not share them say nothing of this one's needs.
    let own_bytes =
        || stream.with_heaps(|it, _| it[Class::Small].spans().map(|it| it.size()).sum());
    let held = if stream.shares_memory() { small_bytes } else { small_bytes.min(own_bytes()) };
    let step = sizing::small_step(held);
    if has_pages && held + len > SMALL_ALLOWANCE {
        take_back_own_pages(stream);
        if let Some(block) = place_with(stream, None) {
            return Ok(Some(block));
        }
        // One small block would keep a whole large page from the driver, so that is cut anew.
        if stream.backing().map().reserved() > relaxed_ceiling(stream, len) + SMALL_ALLOWANCE / 2 {
            stream.release_idle_large(step)?;
        }
    }
    let growth = Growth::of(Class::Small, len, need.limit);
    if let Some(extent) = grow_up_to(stream.backing_mut(), growth, step)? {
        return Ok(place_with(stream, Some(extent)));
    }
    // A loan from a segment keeps the whole of it from the driver.
    if !has_pages && level < ReclaimLevel::LastResort {
        return Ok(None);
    }
    Ok(borrow(stream, need)?.and_then(|extent| place_with(stream, Some(extent))))
}

/// Returns to the small heap the idle parts of its pages that large blocks have taken.
fn take_back_own_pages(stream: &impl StreamMemory) {
    let map = stream.backing().map();
    let is_own = |range: &FreeRange| map.around(range.start).class == Class::Small;
    stream.with_heaps(|heaps, _| {
        for extent in Pick::Where(MIB, &is_own).take(&mut heaps[Class::Large], u64::MAX) {
            heaps[Class::Small].attach(extent);
        }
    });
}

/// Takes a slab from large blocks' memory, or less if that saves looking further.
fn borrow<S: StreamMemory>(stream: &mut S, need: Need) -> Attempt<Extent, ErrorOf<S>> {
    let least = need.request.span();
    let slab = match need.level {
        ReclaimLevel::Usual => sizing::slab_len(least, stream.allocated()),
        _ => least,
    };
    let at_hand = stream.with_heaps(|heaps, _| {
        let heap = &mut heaps[Class::Large];
        heap.alloc(slab).or_else(|| heap.alloc(least))
    });
    let placed = match at_hand {
        Some(block) => Some(Placed::Block(block)),
        None => large::place(stream, Need { request: Request::unaligned(slab), ..need }, false)?,
    };
    let Some(Placed::Block(block)) = placed else { return Ok(None) };
    stream.backing_mut().map_mut().has_lent_to_small = true;
    Ok(Some(
        stream.with_heaps(|heaps, stamp| Extent { stamp, ..heaps[Class::Large].detach(block.id) }),
    ))
}
