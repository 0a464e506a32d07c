//! Blocks that come and go at the front of the latest range, as temporaries do.
//!
//! These give the same result as the search and the merge, in fewer instructions.

use super::nodes::{BlockId, MAX_STAMP, Node, USED};
use super::{Block, Heap};

impl Heap {
    /// Takes `len` addresses from the latest range, if no other can fit as well.
    #[inline(always)]
    pub(super) fn cut_from_latest(&mut self, len: u64) -> Option<Block> {
        let id = self.bins.latest();
        let Node { start, len: available, stamp, .. } = self.nodes[id];
        let is_best = (1..available).contains(&len) && self.bins.rows_are_empty(len, available);
        // Growing the table is a call, for which every register would be saved.
        if !(is_best && self.nodes.has_spare()) {
            return None;
        }
        self.nodes[id].stamp = USED;
        self.free_len -= len;
        let rest = self.cut(id, len, stamp);
        self.bins.replace_latest(rest);
        Some(Block { id, start })
    }

    /// Frees a block whose only free neighbour is the latest range, above it. Says if it was one.
    #[inline(always)]
    pub(super) fn return_to_latest(&mut self, id: BlockId, stamp: u64) -> bool {
        let Node { start, len, stamp: state, below, above, .. } = self.nodes[id];
        let is_plain = state == USED && (1..=MAX_STAMP).contains(&stamp);
        if above != self.bins.latest() || self.nodes[below].is_free() || !is_plain {
            return false;
        }
        let latest = &mut self.nodes[above];
        latest.stamped_end = latest.stamped_end.max(latest.start);
        (latest.start, latest.len) = (start, latest.len + len);
        (latest.stamp, latest.below) = (latest.stamp.max(stamp), below);
        self.nodes[below].above = above;
        self.nodes.remove(id);
        self.free_len += len;
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::{Extent, Heap};

    fn free_ranges(heap: &Heap) -> Vec<[u64; 4]> {
        heap.free_ranges(0).map(|it| [it.start, it.len, it.stamp, it.stamped_end]).collect()
    }

    proptest! {
        #[test]
        fn shortcuts_give_what_the_search_and_the_merge_do(
            steps in prop::collection::vec((0..4u8, 0..9usize, 1..8u64), 1..200),
        ) {
            let [mut short, mut long] = [Heap::new(), Heap::new()];
            for heap in [&mut short, &mut long] {
                heap.attach(Extent { start: 0, len: 1 << 14, stamp: 0, region: 0 });
            }
            let mut live = Vec::new();
            for (kind, choice, number) in steps {
                if kind < 2 || live.is_empty() {
                    let len = number << choice;
                    let (block, twin) = (short.alloc(len), long.search_and_take(len));
                    prop_assert_eq!(block.map(|it| it.start), twin.map(|it| it.start));
                    live.extend(block.zip(twin));
                } else {
                    let index = if kind == 2 { live.len() - 1 } else { choice % live.len() };
                    let (block, twin) = live.remove(index);
                    short.free(block.id, number - 1);
                    long.free_and_merge(twin.id, number - 1);
                }
                prop_assert_eq!(free_ranges(&short), free_ranges(&long));
                prop_assert!(short.check().is_ok());
            }
        }
    }
}
