//! How much to grow, and in what pieces. The architecture page gives the reasons in full.

pub use crate::heap::GRANULE;
use crate::request::MIB;

/// Small blocks may keep this much in pages of their own, idle or not.
pub(crate) const SMALL_ALLOWANCE: u64 = 128 * MIB;

/// An unsplit segment serves a request that is at most this much shorter.
pub const UNSPLIT_SLACK: u64 = 20 * MIB;

/// The longest usual page of a general pool, which is that of PyTorch's expandable segments. Longer ones
/// would save driver calls, but any page may come to hold a single short block, which keeps all of it.
pub const MAX_PAGE: u64 = 20 * MIB;
/// A device or a limit holds at least this many pages, unless requests are long for it.
const PAGES_PER_CAPACITY: u64 = 512;
/// A small device or limit does not give a request more pages than this.
const PAGES_PER_LONG_REQUEST: u64 = 32;
/// A request gets no more pages than this for the sake of packing.
const PAGES_PER_REQUEST: u64 = 64;
/// From this size on, a request gets a page that ends with it, which its free leaves wholly idle.
pub(crate) const OWN_PAGE: u64 = 8 * MIB;
const MAX_SMALL_STEP: u64 = 12 * MIB;

/// Beyond this, the driver's time for a page is mostly for its bytes, and longer ones save little.
pub(crate) const MAX_LONG_PAGE: u64 = 128 * MIB;
/// In a region, a request of up to this length gets one page, and longer pages are an eighth of their request.
const OWN_REGION_PAGE: u64 = 64 * MIB;
const PAGES_PER_REGION_REQUEST: u64 = 8;
const PAGES_PER_GRAPH_POOL: u64 = 256;

/// Whether so little `room` is left of `capacity` that memory matters more than driver calls.
pub(crate) fn is_short(room: u64, capacity: u64) -> bool {
    room < capacity / 16
}

/// The longest page for a large request on a device, or under a limit, of `capacity`.
pub(crate) fn longest_page(request: u64, capacity: u64) -> u64 {
    (capacity / PAGES_PER_CAPACITY).max(request / PAGES_PER_LONG_REQUEST).min(MAX_PAGE)
}

/// The longest page for a request of a size that does not recur, when `room` is left.
///
/// Such blocks leave many holes, each with part of a page at both ends. That cannot be mended once
/// memory is short, so pages shrink early, over the last two thirds of the room.
pub(crate) fn page_for_odd_size(request: u64, room: u64, capacity: u64) -> u64 {
    let by_room = room / (capacity / 3 * 2 / MAX_PAGE).max(1);
    by_room.max(request / PAGES_PER_REQUEST).max(2 * GRANULE).min(longest_page(request, capacity))
}

/// The page for a request to a region that is too long for a usual page. Each sleep and wake costs driver
/// calls for every page, and such blocks, as those of a KV cache, are seldom freed.
pub(crate) fn region_page(request: u64) -> Option<u64> {
    let own = request.next_multiple_of(GRANULE).min(OWN_REGION_PAGE);
    (request > MAX_PAGE).then(|| (request / PAGES_PER_REGION_REQUEST).clamp(own, MAX_LONG_PAGE))
}

/// The longest page for `bytes` that spill. Making host pages costs by the byte, and far more than
/// mapping them, so they are short enough to be joined with little waste.
pub(crate) fn host_page(bytes: u64) -> u64 {
    (bytes / PAGES_PER_LONG_REQUEST).next_multiple_of(GRANULE).clamp(GRANULE, MAX_PAGE)
}

/// The least that a pool of `reserved` bytes grows by for a large request, from a stream that can use
/// `own` of them. Small steps suit a small job, but cost too many calls in a large one of many streams.
pub(crate) fn growth_step((own, reserved): (u64, u64), page_len: u64, request: u64) -> u64 {
    let for_short_request = (own / 16).max((reserved / 32).min(MAX_PAGE * 3 / 5));
    page_len.min(if request >= OWN_PAGE { request } else { for_short_request })
}

/// Whether a request whose size does not recur gets [even pages](even_page), on a stream that can use `own` bytes.
/// Pages that end with such blocks are short and many, which pays only while a few MiB matter.
pub(crate) fn odd_size_gets_even_pages(own: u64, request: u64) -> bool {
    own >= 4096 * MIB && request >= OWN_PAGE
}

/// The length of pages that are all alike, wherever their blocks end. It is nine tenths of the `longest`, so that
/// a trim leaves less around the live blocks than it does under expandable segments.
pub(crate) fn even_page(longest: u64, unit: u64) -> u64 {
    (longest * 9 / 10).next_multiple_of(unit)
}

/// What small blocks grow by when they have `reserved` bytes. It is generous, because their
/// layout drifts a little in a loop, and should not need a page many steps in.
pub(crate) fn small_step(reserved: u64) -> u64 {
    (reserved / 8).clamp(GRANULE, MAX_SMALL_STEP)
}

/// Up to this many reserved bytes, a pool that has had `demand` live grows rather than stitch holes.
pub(crate) fn relaxed_ceiling(demand: u64) -> u64 {
    demand + (demand / 64).min(16 * MIB + demand / 400).min(48 * MIB)
}

/// The least that a graph pool grows by when it holds `bytes`.
pub(crate) fn graph_step(bytes: u64) -> u64 {
    (bytes / PAGES_PER_GRAPH_POOL).clamp(GRANULE, MAX_LONG_PAGE)
}

/// The longest page that it makes for a request. A capture's blocks are cut anew by each later graph, and
/// so get several pages. Outside one, a block gets a page of its own, as it does a segment in PyTorch's pools.
pub(crate) fn graph_page(reserved: u64, request: u64, is_captured: bool) -> u64 {
    let for_request = if is_captured { (request / 8).min(MAX_PAGE) } else { request };
    for_request.next_multiple_of(GRANULE).min(MAX_LONG_PAGE).max(graph_step(reserved + request))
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
