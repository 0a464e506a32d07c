//! How much to grow, and in what pieces. The architecture page gives the reasons in full.

use crate::request::MIB;

/// Small blocks may keep this much in pages of their own, idle or not.
pub(crate) const SMALL_ALLOWANCE: u64 = 128 * MIB;
/// The shortest page, and what every page and segment is aligned to.
pub const GRANULE: u64 = 2 * MIB;

/// An unsplit segment serves a request that is at most this much shorter.
pub const UNSPLIT_SLACK: u64 = 20 * MIB;

const MIN_PAGE: u64 = 12 * MIB;
const MAX_PAGE: u64 = 128 * MIB;
/// A pool is about this many pages across. A driver call costs the same for any page, and the
/// waste at the ends of holes then stays a fixed share of the pool.
const PAGES_PER_POOL: u64 = 128;
/// A long request gets longer pages, up to this share of it: they will be joined in long runs.
const PAGES_PER_REQUEST: u64 = 24;
/// From this size on, a request gets a page that ends with it, which its free leaves wholly idle.
const OWN_PAGE: u64 = 8 * MIB;

/// The longest page that a pool of `reserved` bytes, `capacity` at most, makes for a request.
pub(crate) fn page_len(reserved: u64, capacity: u64, request: u64) -> u64 {
    // Short blocks leave short holes, which would hold no long page.
    let for_pool = (reserved / PAGES_PER_POOL).min((2 * request).max(2 * MIN_PAGE));
    // The pages of a pool's start are mapped again in every alias mapping that spans them.
    let shortest = (request / 2).clamp(MIN_PAGE, 2 * MIN_PAGE);
    for_pool
        .max(request / PAGES_PER_REQUEST)
        .clamp(shortest, MAX_PAGE)
        .min(capacity / PAGES_PER_POOL)
}

/// The least that large blocks grow by.
pub(crate) fn growth_step(page_len: u64, request: u64) -> u64 {
    if request >= OWN_PAGE { page_len.min(request) } else { page_len }
}

/// What small blocks grow by when they have `reserved` bytes. It is generous, because their
/// layout drifts a little in a loop, and should not need a page many steps in.
pub(crate) fn small_step(reserved: u64) -> u64 {
    (reserved / 8).clamp(GRANULE, MIN_PAGE)
}

/// Up to this many reserved bytes, a pool grows rather than stitch holes. One that has moved each
/// of its `pages` several times over has a layout that does not settle, and gets more slack.
pub(crate) fn relaxed_ceiling(demand: u64, pages: u64, pages_moved: u64) -> u64 {
    let is_unsettled = pages_moved > 512 + 2 * pages;
    demand + if is_unsettled { demand / 64 + 96 * MIB } else { demand / 200 + 16 * MIB }
}

/// The length of a graph pool's pages, and the least that it grows by, when it holds `bytes`.
pub(crate) fn graph_step(bytes: u64) -> u64 {
    (bytes / (2 * PAGES_PER_POOL)).clamp(GRANULE, MAX_PAGE)
}

/// The segment for a large request. Shorter requests share one.
pub(crate) fn segment_len(request: u64) -> u64 {
    if request < 10 * MIB { 20 * MIB } else { request }
}

/// What small blocks of `size` borrow at a time, on a stream that has `allocated` bytes. It is a
/// multiple of `size`, so a run of equal blocks wastes nothing.
pub(crate) fn slab_len(size: u64, allocated: u64) -> u64 {
    let len = (allocated / 8).clamp(MIB / 4, 4 * MIB);
    (len / size).max(1) * size
}
