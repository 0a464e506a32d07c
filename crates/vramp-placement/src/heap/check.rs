//! The heap's invariants.

use std::collections::HashSet;

use super::Heap;
use super::bins::bin_of;
use super::nodes::{BlockId, EDGE, NIL, USED};

/// An invariant that does not hold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("corrupt heap: {0}")]
pub struct Corruption(&'static str);

fn require(holds: bool, otherwise: &'static str) -> Result<(), Corruption> {
    if holds { Ok(()) } else { Err(Corruption(otherwise)) }
}

impl Heap {
    /// Checks every invariant, in linear time.
    pub fn check(&self) -> Result<(), Corruption> {
        let mut free = self.check_spans()?;
        let free_len: u64 = free.iter().map(|&id| self.nodes[id].len).sum();
        require(free_len == self.free_len, "the free length is miscounted")?;
        let latest = self.bins.latest();
        require(latest == NIL || free.remove(&latest), "the latest range is not free")?;
        for bin in self.bins.filled_descending() {
            let (mut prev, mut id) = (NIL, self.bins.head(bin));
            require(id != NIL, "an empty bin is marked as filled")?;
            while id != NIL {
                let node = &self.nodes[id];
                require(free.remove(&id), "a bin lists what is not a free range")?;
                require(bin_of(node.len) == bin, "a range is in the wrong bin")?;
                require(node.prev_in_bin == prev, "a bin's links disagree")?;
                (prev, id) = (id, node.next_in_bin);
            }
        }
        require(free.is_empty(), "a free range is in no bin")
    }

    /// Walks every span, and returns the free ranges met.
    fn check_spans(&self) -> Result<HashSet<BlockId>, Corruption> {
        let (mut free, mut nodes_met) = (HashSet::new(), 0);
        let mut previous = None;
        for (&start, span) in &self.spans {
            require(previous.is_none_or(|(end, _)| end <= start), "spans overlap")?;
            require(previous != Some((start, span.region)), "adjacent spans are not merged")?;
            previous = Some((span.end, span.region));
            let (mut below, mut at) = (span.lower_edge, start);
            while at < span.end {
                let id = self.nodes[below].above;
                let node = &self.nodes[id];
                require(node.below == below, "neighbour links disagree")?;
                require(node.start == at && node.len > 0, "ranges do not tile their span")?;
                if node.stamp != USED {
                    require(node.is_free(), "a span holds a spare or edge node")?;
                    require(!self.nodes[below].is_free(), "free neighbours are not merged")?;
                    free.insert(id);
                }
                (below, at) = (id, at + node.len);
                nodes_met += 1;
            }
            let edges = [span.lower_edge, span.upper_edge];
            require(edges.iter().all(|&id| self.nodes[id].stamp == EDGE), "an edge is missing")?;
            require(at == span.end && self.nodes[below].above == edges[1], "a span ends badly")?;
            nodes_met += 2;
        }
        require(nodes_met == self.nodes.in_use(), "a node is lost")?;
        Ok(free)
    }
}
