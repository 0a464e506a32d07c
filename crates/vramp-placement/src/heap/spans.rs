//! Handing addresses to a heap and taking them away.
//!
//! A span is an unbroken stretch of a heap's addresses. An edge node sits at each end, so that
//! allocating and freeing never look at spans.

use std::ops::Range;

use super::nodes::{BlockId, EDGE, MAX_STAMP, Node, USED};
use super::{FreeRange, Heap};

/// The shortest page, and what every page and segment is aligned to.
pub const GRANULE: u64 = 2 << 20;

/// A free range on its way into or out of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its first address.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// Its stamp.
    pub stamp: u64,
    /// Adjacent extents merge only if this label is the same.
    pub region: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub end: u64,
    pub region: u64,
    pub lower_edge: BlockId,
    pub upper_edge: BlockId,
}

impl Heap {
    /// Adds free addresses, in time logarithmic in the number of spans.
    ///
    /// # Panics
    /// If the extent is empty, passes the last address, or overlaps what the heap holds.
    pub fn attach(&mut self, extent: Extent) {
        let id = self.attach_in_use(extent);
        self.free(id, extent.stamp);
    }

    /// As [`attach`](Self::attach), but the addresses become one block in use.
    pub fn attach_in_use(&mut self, extent: Extent) -> BlockId {
        let Extent { start, len, region, .. } = extent;
        let end = start.checked_add(len).expect("the extent passes the last address");
        let lower = self.spans.range(..end).next_back().map(|(&start, &span)| (start, span));
        assert!(len > 0 && lower.is_none_or(|(_, span)| span.end <= start), "bad extent");

        let id = self.nodes.add(Node::new(start, len, USED));
        let (span_start, lower_edge) = match lower {
            Some((span_start, span)) if span.end == start && span.region == region => {
                self.nodes.link(self.nodes[span.upper_edge].below, id);
                self.nodes.remove(span.upper_edge);
                (span_start, span.lower_edge)
            }
            _ => (start, self.add_edge_below(id)),
        };
        let (end, upper_edge) = match self.spans.get(&end).copied() {
            Some(span) if span.region == region => {
                self.spans.remove(&end);
                self.nodes.link(id, self.nodes[span.lower_edge].above);
                self.nodes.remove(span.lower_edge);
                (span.end, span.upper_edge)
            }
            _ => (end, self.add_edge_above(id)),
        };
        self.spans.insert(span_start, Span { end, region, lower_edge, upper_edge });
        id
    }

    /// Takes the addresses of a block in use out of the heap. The extent's stamp is zero.
    pub fn detach(&mut self, id: BlockId) -> Extent {
        let Node { start, len, stamp, below, above, .. } = self.nodes[id];
        assert!(stamp == USED, "the block is not in use");
        let (&span_start, &span) =
            self.spans.range(..=start).next_back().expect("every block lies in a span");
        self.nodes.remove(id);
        if below == span.lower_edge {
            self.nodes.remove(below);
            self.spans.remove(&span_start);
        } else {
            let upper_edge = self.add_edge_above(below);
            self.spans.insert(span_start, Span { end: start, upper_edge, ..span });
        }
        if above == span.upper_edge {
            self.nodes.remove(above);
        } else {
            let lower_edge = self.add_edge_below(above);
            self.spans.insert(start + len, Span { lower_edge, ..span });
        }
        Extent { start, len, stamp: 0, region: span.region }
    }

    /// The unbroken stretches of addresses that the heap holds, free or not, in rising order.
    pub fn spans(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        self.spans.iter().map(|(&start, span)| start..span.end)
    }

    /// The blocks in use with their addresses, in rising order.
    pub fn blocks(&self) -> impl Iterator<Item = (BlockId, std::ops::Range<u64>)> {
        let ids = self.spans.values().flat_map(|span| {
            let next = |&id: &BlockId| (id != span.upper_edge).then(|| self.nodes[id].above);
            std::iter::successors(Some(span.lower_edge), next)
        });
        ids.filter_map(|id| {
            let Node { start, len, stamp, .. } = self.nodes[id];
            (stamp == USED).then(|| (id, start..start + len))
        })
    }

    /// The free ranges that could be part of an idle page: those that are long enough for one, and those
    /// at the edge of a span, which may go on in another heap. It visits no other range.
    pub fn movable_ranges(&self) -> impl Iterator<Item = FreeRange> {
        let ends = self.spans.values().flat_map(|span| {
            let (first, last) =
                (self.nodes[span.lower_edge].above, self.nodes[span.upper_edge].below);
            [first].into_iter().chain((last != first).then_some(last))
        });
        let short_ends =
            ends.filter(|&id| self.nodes[id].is_free() && self.nodes[id].len < GRANULE);
        self.free_ranges(GRANULE).chain(short_ends.map(|id| self.describe(id)))
    }

    /// The free range that directly follows a block in use.
    pub(crate) fn free_above(&self, id: BlockId) -> Option<FreeRange> {
        let above = self.nodes[id].above;
        (self.nodes[above].stamp <= MAX_STAMP).then(|| self.describe(above))
    }

    /// The free range with which the last span that starts at or below `address` begins.
    pub(crate) fn free_at_span_start(&self, address: u64) -> Option<FreeRange> {
        let (_, span) = self.spans.range(..=address).next_back()?;
        self.free_above(span.lower_edge)
    }

    fn add_edge_below(&mut self, id: BlockId) -> BlockId {
        let edge = self.nodes.add(Node::new(0, 0, EDGE));
        self.nodes.link(edge, id);
        edge
    }

    fn add_edge_above(&mut self, id: BlockId) -> BlockId {
        let edge = self.nodes.add(Node::new(0, 0, EDGE));
        self.nodes.link(id, edge);
        edge
    }
}

impl Extent {
    /// What is left of it without `pages`.
    pub fn without(self, pages: &[Range<u64>]) -> Vec<Self> {
        let part = |it: Range<u64>| Self { start: it.start, len: it.end - it.start, ..self };
        let pages = rangemap::RangeSet::from_iter(pages.iter().cloned());
        pages.gaps(&(self.start..self.start + self.len)).map(part).collect()
    }
}
