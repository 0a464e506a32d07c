//! Finding, splitting and merging ranges.

mod bins;
mod check;
mod nodes;
mod shortcuts;
mod spans;

use std::collections::BTreeMap;
use std::ops::Range;

use bins::{Bins, bin_of};
pub use check::Corruption;
pub use nodes::BlockId;
use nodes::{EDGE, MAX_STAMP, NIL, Node, Nodes, USED};
use spans::Span;
pub use spans::{Extent, GRANULE};

/// How many ranges of a request's own bin are looked at. Exact fits dominate real programs, and
/// plain TLSF would skip that bin.
const PROBES: usize = 8;

/// How hard to look for a range that is only just long enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Search {
    /// In constant time. It may overlook a range that is under 1/32 longer than needed.
    Quick,
    /// It overlooks none, and is linear in the number of ranges of nearly that length.
    Full,
}

/// A block in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// What to pass to [`Heap::free`].
    pub id: BlockId,
    /// Its first address.
    pub start: u64,
}

/// A free range, as [`Heap::free_ranges`] lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FreeRange {
    /// What to pass to [`Heap::claim`], before the heap frees or attaches anything.
    pub id: BlockId,
    /// Its first address.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// The highest stamp of its parts.
    pub stamp: u64,
    /// From this address to its end, the range was only ever stamped zero.
    pub stamped_end: u64,
    /// Whether it borders on addresses that this heap does not hold.
    pub at_edge: bool,
}

impl FreeRange {
    /// The first address past the range.
    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The part at its end whose stamp is at most `max_stamp`, if there is one.
    pub fn up_to(self, max_stamp: u64) -> Option<Range<u64>> {
        let start = if self.stamp <= max_stamp { self.start } else { self.stamped_end };
        (start < self.end()).then(|| start..self.end())
    }
}

/// A set of address ranges, cut into blocks.
///
/// Lengths are used as given: if all of them are multiples of some unit, so are all addresses.
/// Passing a [`BlockId`] in the wrong state is a bug in the caller, and panics.
#[derive(Debug)]
pub struct Heap {
    nodes: Nodes,
    free_len: u64,
    bins: Bins,
    spans: BTreeMap<u64, Span>,
}

impl Default for Heap {
    fn default() -> Self {
        Self::new()
    }
}

impl Heap {
    /// A heap with no addresses; see [`attach`](Self::attach).
    pub fn new() -> Self {
        Self { nodes: Nodes::new(), free_len: 0, bins: Bins::new(), spans: BTreeMap::new() }
    }

    /// The total length of all free ranges.
    pub fn free_len(&self) -> u64 {
        self.free_len
    }

    /// The length of the longest free range.
    pub fn longest_free(&self) -> u64 {
        let long = self.free_ranges(0).take(2).map(|range| range.len).max().unwrap_or(0);
        self.free_ranges(long).map(|range| range.len).max().unwrap_or(0)
    }

    /// Takes `len` addresses from a range that fits well, in constant time.
    ///
    /// It may overlook a range that is under 1/32 longer than `len`.
    #[inline(always)]
    pub fn alloc(&mut self, len: u64) -> Option<Block> {
        self.cut_from_latest(len).or_else(|| self.search_and_take(len))
    }

    /// Takes `len` addresses that start at a multiple of `align`, from the range that
    /// [`best_fit`](Self::best_fit) gives for `search_len`, if that has room for the alignment.
    pub fn alloc_aligned(
        &mut self,
        len: u64,
        align: u64,
        search_len: u64,
        search: Search,
    ) -> Option<Block> {
        let range = self.best_fit(search_len, search)?;
        let start = range.start.checked_next_multiple_of(align)?;
        (len > 0 && start.checked_add(len)? <= range.end())
            .then(|| self.carve(&range, start..start + len))
    }

    /// As [`alloc_aligned`](Self::alloc_aligned), for a heap whose ranges all start at multiples of
    /// `unit`. It tries the best fit for `len`, and then a range with room for any padding.
    pub fn alloc_at_multiple(
        &mut self,
        len: u64,
        align: u64,
        unit: u64,
        search: Search,
    ) -> Option<Block> {
        // A freed block of the same request is an exact fit, with no room for padding.
        let exact = self.alloc_aligned(len, align, len, search);
        if exact.is_some() || align <= unit {
            return exact;
        }
        self.alloc_aligned(len, align, len.checked_add(align - unit)?, search)
    }

    /// A free range of at least `len`, and within 1/32 of the shortest such.
    pub fn best_fit(&self, len: u64, search: Search) -> Option<FreeRange> {
        let probes = if search == Search::Quick { PROBES } else { usize::MAX };
        self.find(len, probes).map(|id| self.describe(id))
    }

    /// The free range that holds all of `part`, in time linear in those that are as long.
    pub fn free_around(&self, part: &Range<u64>) -> Option<FreeRange> {
        self.free_ranges(part.end - part.start)
            .find(|it| it.start <= part.start && part.end <= it.end())
    }

    /// Turns `part` of a free range into a block in use.
    pub fn carve(&mut self, range: &FreeRange, part: Range<u64>) -> Block {
        self.claim(range.id);
        Block { start: part.start, id: self.shrink(range.id, part, range) }
    }

    /// Returns a block and merges it with its free neighbours, in constant time.
    ///
    /// # Panics
    /// If the block is not in use, or `stamp` is one of the three highest values.
    #[inline(always)]
    pub fn free(&mut self, id: BlockId, stamp: u64) {
        if !self.return_to_latest(id, stamp) {
            self.free_and_merge(id, stamp);
        }
    }

    /// Frees a block that was claimed or cut from `origin`, with the stamps that it had there.
    pub fn put_back(&mut self, id: BlockId, origin: &FreeRange) {
        self.free_stamped(id, origin.stamp, origin.stamped_end);
    }

    /// Lowers to zero the stamps that are at most `max_stamp`, in time linear in the free ranges.
    pub fn clear_stamps(&mut self, max_stamp: u64) {
        let old = self.free_ranges(0).filter(|range| (1..=max_stamp).contains(&range.stamp));
        for id in old.map(|range| range.id).collect::<Vec<_>>() {
            (self.nodes[id].stamp, self.nodes[id].stamped_end) = (0, 0);
        }
    }

    /// The free ranges of at least `min_len`, the one changed last and then the others, longest
    /// first to within 1/32.
    pub fn free_ranges(&self, min_len: u64) -> impl Iterator<Item = FreeRange> {
        let listed = |id: BlockId| (id != NIL).then_some(id);
        let in_bins =
            self.bins.filled_descending().take_while(move |&bin| bin >= bin_of(min_len)).flat_map(
                move |bin| {
                    std::iter::successors(listed(self.bins.head(bin)), move |&id| {
                        listed(self.nodes[id].next_in_bin)
                    })
                },
            );
        listed(self.bins.latest())
            .into_iter()
            .chain(in_bins)
            .map(|id| self.describe(id))
            .filter(move |range| range.len >= min_len)
    }

    /// Turns a whole free range into a block in use, with the same id.
    #[inline(always)]
    pub fn claim(&mut self, id: BlockId) {
        assert!(self.nodes[id].is_free(), "the range is not free");
        self.bins.remove(&mut self.nodes, id);
        let node = &mut self.nodes[id];
        node.stamp = USED;
        self.free_len -= node.len;
    }

    /// Cuts a block in two. `id` keeps the addresses below `at`; the result names the rest.
    pub fn split(&mut self, id: BlockId, at: u64) -> BlockId {
        let Node { start, len, stamp, .. } = self.nodes[id];
        assert!(stamp == USED && start < at && at - start < len, "bad block or address");
        self.cut(id, at - start, USED)
    }

    /// Keeps `part` of a block that came from `origin`, and puts back the rest.
    pub fn shrink(&mut self, mut id: BlockId, part: Range<u64>, origin: &FreeRange) -> BlockId {
        if part.start != self.nodes[id].start {
            let front = id;
            id = self.split(front, part.start);
            self.put_back(front, origin);
        }
        if part.end != part.start + self.nodes[id].len {
            let back = self.split(id, part.end);
            self.put_back(back, origin);
        }
        id
    }

    #[inline(never)]
    fn search_and_take(&mut self, len: u64) -> Option<Block> {
        let id = self.find(len, PROBES)?;
        Some(self.take_front(id, len))
    }

    #[inline(never)]
    fn free_and_merge(&mut self, id: BlockId, stamp: u64) {
        self.free_stamped(id, stamp, u64::MAX);
    }

    fn describe(&self, id: BlockId) -> FreeRange {
        let Node { start, len, stamp, stamped_end, below, above, .. } = self.nodes[id];
        let at_edge = self.nodes[below].stamp == EDGE || self.nodes[above].stamp == EDGE;
        let stamp = if stamped_end > start { stamp } else { 0 };
        FreeRange { id, start, len, stamp, stamped_end: stamped_end.max(start), at_edge }
    }

    #[inline(always)]
    fn free_stamped(&mut self, id: BlockId, mut stamp: u64, stamped_end: u64) {
        let Node { mut start, mut len, stamp: state, mut below, mut above, .. } = self.nodes[id];
        assert!(state == USED && stamp <= MAX_STAMP, "bad block or stamp");
        let mut stamped_end = if stamp == 0 { 0 } else { stamped_end.min(start + len) };
        self.free_len += len;
        if let Some(lower) = self.absorb(below) {
            (start, below) = (lower.start, lower.below);
            len += lower.len;
            (stamp, stamped_end) = (stamp.max(lower.stamp), stamped_end.max(lower.stamped_end));
            self.nodes[below].above = id;
        }
        if let Some(upper) = self.absorb(above) {
            above = upper.above;
            len += upper.len;
            (stamp, stamped_end) = (stamp.max(upper.stamp), stamped_end.max(upper.stamped_end));
            self.nodes[above].below = id;
        }
        self.nodes[id] = Node { stamped_end, below, above, ..Node::new(start, len, stamp) };
        self.bins.insert(&mut self.nodes, id);
    }

    #[inline(always)]
    fn find(&self, len: u64, mut probes: usize) -> Option<BlockId> {
        if len == 0 {
            return None;
        }
        let (bin, latest) = (bin_of(len), self.bins.latest());
        let latest_len = self.nodes[latest].len;
        if latest_len == len {
            return Some(latest);
        }
        let (mut best, mut best_len) = (NIL, u64::MAX);
        let mut id = self.bins.head(bin);
        while id != NIL && probes > 0 {
            let node = &self.nodes[id];
            if node.len == len {
                return Some(id);
            }
            if len < node.len && node.len < best_len {
                (best, best_len) = (id, node.len);
            }
            id = node.next_in_bin;
            probes -= 1;
        }
        if best == NIL
            && let Some(bin) = self.bins.filled_above(bin)
        {
            best = self.bins.head(bin);
            best_len = self.nodes[best].len;
        }
        if len < latest_len && latest_len <= best_len {
            best = latest;
        }
        (best != NIL).then_some(best)
    }

    #[inline(always)]
    fn take_front(&mut self, id: BlockId, len: u64) -> Block {
        let Node { start, len: available, stamp, .. } = self.nodes[id];
        self.bins.remove(&mut self.nodes, id);
        self.nodes[id].stamp = USED;
        self.free_len -= len;
        if available > len {
            let rest = self.cut(id, len, stamp);
            self.bins.insert(&mut self.nodes, rest);
        }
        Block { id, start }
    }

    /// Shortens `id` to `keep`, and makes a node with `stamp` for the remainder.
    #[inline(always)]
    fn cut(&mut self, id: BlockId, keep: u64, stamp: u64) -> BlockId {
        let Node { start, len, stamped_end, above, .. } = self.nodes[id];
        let rest = self.nodes.add(Node {
            stamped_end,
            below: id,
            above,
            ..Node::new(start + keep, len - keep, stamp)
        });
        self.nodes[above].below = rest;
        let node = &mut self.nodes[id];
        node.above = rest;
        node.len = keep;
        rest
    }

    /// Removes a neighbour if it is free, and returns what it was.
    #[inline(always)]
    fn absorb(&mut self, id: BlockId) -> Option<Node> {
        if !self.nodes[id].is_free() {
            return None;
        }
        let node = self.nodes[id];
        self.bins.remove(&mut self.nodes, id);
        self.nodes.remove(id);
        Some(node)
    }
}
