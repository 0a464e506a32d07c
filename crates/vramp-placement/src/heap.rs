//! Finding, splitting and merging ranges.

use std::collections::BTreeMap;

use crate::bins::{Bins, bin_of};
use crate::nodes::{BlockId, EDGE, MAX_STAMP, NIL, Node, Nodes, USED};
use crate::spans::Span;

/// How many ranges of a request's own bin are looked at. Exact fits dominate real programs, and
/// plain TLSF would skip that bin.
const PROBES: usize = 8;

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
    /// Whether it borders on addresses that this heap does not hold.
    pub at_edge: bool,
}

impl FreeRange {
    /// The first address past the range.
    pub fn end(&self) -> u64 {
        self.start + self.len
    }
}

/// A set of address ranges, cut into blocks.
///
/// Lengths are used as given: if all of them are multiples of some unit, so are all addresses.
/// Passing a [`BlockId`] in the wrong state is a bug in the caller, and panics.
#[derive(Debug)]
pub struct Heap {
    pub(crate) nodes: Nodes,
    pub(crate) free_len: u64,
    pub(crate) bins: Bins,
    pub(crate) spans: BTreeMap<u64, Span>,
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

    /// Takes `len` addresses from a range that fits well, in constant time.
    ///
    /// It may overlook a range that is under 1/32 longer than `len`.
    pub fn alloc(&mut self, len: u64) -> Option<Block> {
        let id = self.find(len, PROBES)?;
        Some(self.take_front(id, len))
    }

    /// Takes `len` addresses that start at a multiple of `align`, from a range of at least
    /// `search_len`. That must leave room for the alignment, or nothing may be found.
    ///
    /// It overlooks no range, and so is linear in the number of ranges close to `search_len`.
    pub fn alloc_aligned(&mut self, len: u64, align: u64, search_len: u64) -> Option<Block> {
        let id = self.find(search_len, usize::MAX)?;
        let Node { start, len: available, stamp, .. } = self.nodes[id];
        let padding = start.checked_next_multiple_of(align)? - start;
        if padding.checked_add(len)? > available {
            return None;
        }
        self.claim(id);
        let start = start + padding;
        Some(Block { id: self.shrink(id, start, len, stamp), start })
    }

    /// Returns a block and merges it with its free neighbours, in constant time.
    ///
    /// # Panics
    /// If the block is not in use, or `stamp` is one of the three highest values.
    pub fn free(&mut self, id: BlockId, mut stamp: u64) {
        let Node { mut start, mut len, stamp: state, mut below, mut above, .. } = self.nodes[id];
        assert!(state == USED && stamp <= MAX_STAMP, "bad block or stamp");
        self.free_len += len;
        if let Some(lower) = self.absorb(below) {
            (start, below) = (lower.start, lower.below);
            len += lower.len;
            stamp = stamp.max(lower.stamp);
            self.nodes[below].above = id;
        }
        if let Some(upper) = self.absorb(above) {
            above = upper.above;
            len += upper.len;
            stamp = stamp.max(upper.stamp);
            self.nodes[above].below = id;
        }
        self.nodes[id] = Node { below, above, ..Node::new(start, len, stamp) };
        self.bins.insert(&mut self.nodes, id);
    }

    /// The free ranges of at least `min_len`, longest first to within 1/32.
    pub fn free_ranges(&self, min_len: u64) -> impl Iterator<Item = FreeRange> {
        let listed = |id: BlockId| (id != NIL).then_some(id);
        self.bins
            .filled_descending()
            .take_while(move |&bin| bin >= bin_of(min_len))
            .flat_map(move |bin| {
                std::iter::successors(listed(self.bins.head(bin)), move |&id| {
                    listed(self.nodes[id].next_in_bin)
                })
            })
            .map(|id| {
                let Node { start, len, stamp, below, above, .. } = self.nodes[id];
                let at_edge = self.nodes[below].stamp == EDGE || self.nodes[above].stamp == EDGE;
                FreeRange { id, start, len, stamp, at_edge }
            })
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

    /// Keeps `len` addresses of a block from `start` on, and frees the rest with `stamp`.
    pub fn shrink(&mut self, mut id: BlockId, start: u64, len: u64, stamp: u64) -> BlockId {
        if start != self.nodes[id].start {
            let front = id;
            id = self.split(front, start);
            self.free(front, stamp);
        }
        if len != self.nodes[id].len {
            let back = self.split(id, start + len);
            self.free(back, stamp);
        }
        id
    }

    #[inline(always)]
    fn find(&self, len: u64, mut probes: usize) -> Option<BlockId> {
        if len == 0 {
            return None;
        }
        let bin = bin_of(len);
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
        if best != NIL {
            return Some(best);
        }
        self.bins.filled_above(bin).map(|bin| self.bins.head(bin))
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
        let Node { start, len, above, .. } = self.nodes[id];
        let rest =
            self.nodes.add(Node { below: id, above, ..Node::new(start + keep, len - keep, stamp) });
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
