//! The table of ranges, each linked by index to its neighbours in address order.

use std::ops::{Index, IndexMut};

/// Names a range within one [`Heap`](crate::Heap), until that range is freed or merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(u32);

impl BlockId {
    /// Names no range in any heap.
    pub const NONE: Self = NIL;
}

/// Ends a list. It names a real node, so that linking to it needs no branch.
pub(super) const NIL: BlockId = BlockId(0);

/// In place of a stamp: the node is a block in use.
pub(super) const USED: u64 = u64::MAX;
/// In place of a stamp: the node marks the end of a span, and nothing merges across it.
pub(super) const EDGE: u64 = u64::MAX - 1;
/// In place of a stamp: the node describes nothing.
const SPARE: u64 = u64::MAX - 2;
pub(super) const MAX_STAMP: u64 = SPARE - 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub start: u64,
    pub len: u64,
    pub stamp: u64,
    /// In a free range, the stamp applies only below this address.
    pub stamped_end: u64,
    pub below: BlockId,
    pub above: BlockId,
    pub prev_in_bin: BlockId,
    pub next_in_bin: BlockId,
}

impl Node {
    #[inline(always)]
    pub const fn new(start: u64, len: u64, stamp: u64) -> Self {
        Self {
            start,
            len,
            stamp,
            stamped_end: 0,
            below: NIL,
            above: NIL,
            prev_in_bin: NIL,
            next_in_bin: NIL,
        }
    }

    #[inline(always)]
    pub fn is_free(&self) -> bool {
        self.stamp <= MAX_STAMP
    }
}

#[derive(Debug)]
pub(super) struct Nodes {
    table: Vec<Node>,
    first_spare: BlockId,
}

impl Nodes {
    pub fn new() -> Self {
        Self { table: vec![Node::new(0, 0, SPARE)], first_spare: NIL }
    }

    #[inline(always)]
    pub fn has_spare(&self) -> bool {
        self.first_spare != NIL
    }

    #[inline(always)]
    pub fn add(&mut self, node: Node) -> BlockId {
        if !self.has_spare() {
            self.add_spare();
        }
        let id = self.first_spare;
        self.first_spare = std::mem::replace(&mut self[id], node).next_in_bin;
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, id: BlockId) {
        let next = std::mem::replace(&mut self.first_spare, id);
        let node = &mut self[id];
        node.stamp = SPARE;
        node.next_in_bin = next;
    }

    #[inline(always)]
    pub fn link(&mut self, below: BlockId, above: BlockId) {
        self[below].above = above;
        self[above].below = below;
    }

    pub fn in_use(&self) -> usize {
        self.table.iter().filter(|node| node.stamp != SPARE).count()
    }

    #[cold]
    fn add_spare(&mut self) {
        let len = self.table.len();
        self.first_spare = BlockId(u32::try_from(len).expect("a heap holds under 2^32 ranges"));
        if len == self.table.capacity() {
            // Doubling would nearly double the host memory that a block costs.
            self.table.reserve_exact(len / 4 + 64);
        }
        self.table.push(Node::new(0, 0, SPARE));
    }
}

impl Index<BlockId> for Nodes {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: BlockId) -> &Node {
        &self.table[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Nodes {
    #[inline(always)]
    fn index_mut(&mut self, id: BlockId) -> &mut Node {
        &mut self.table[id.0 as usize]
    }
}
