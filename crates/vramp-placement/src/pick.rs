//! Choosing free ranges to move from one heap to another.

use std::ops::Range;

use crate::heap::{Extent, FreeRange, Heap};

/// Which free ranges to take from a heap.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    /// Every one.
    All,
    /// Those that [could be part of an idle page](Heap::movable_ranges). A shorter hole between live
    /// blocks is better left to merge with those.
    Movable,
    /// The shortest whose length is within these bounds.
    BestFit(u64, u64),
    /// Those of at least this length that pass the test.
    Where(u64, &'a dyn Fn(&FreeRange) -> bool),
}

impl Pick<'_> {
    /// Detaches what is picked of the memory with stamps up to `max_stamp`. It keeps its stamps.
    pub fn take(self, heap: &mut Heap, max_stamp: u64) -> Vec<Extent> {
        let parts = self.parts(heap, max_stamp);
        let detach = |(range, part): (FreeRange, Range<u64>)| {
            let stamp = if part.start < range.stamped_end { range.stamp } else { 0 };
            let block = heap.carve(&range, part);
            Extent { stamp, ..heap.detach(block.id) }
        };
        parts.into_iter().map(detach).collect()
    }

    /// The highest stamp among the picked ranges, if there are any.
    pub fn newest(self, heap: &Heap) -> Option<u64> {
        self.parts(heap, u64::MAX).iter().map(|(range, _)| range.stamp).max()
    }

    /// The picked ranges, each with its part whose stamps are at most `max_stamp`.
    fn parts(self, heap: &Heap, max_stamp: u64) -> Vec<(FreeRange, Range<u64>)> {
        let with_part = move |range: FreeRange| Some((range, range.up_to(max_stamp)?));
        let from = |min_len| heap.free_ranges(min_len).filter_map(with_part);
        let len = |(_, part): &(FreeRange, Range<u64>)| part.end - part.start;
        match self {
            _ if heap.free_len() == 0 => Vec::new(),
            Self::All => from(0).collect(),
            Self::Movable => heap.movable_ranges().filter_map(with_part).collect(),
            Self::BestFit(least, most) => Vec::from_iter(
                from(least).filter(|it| (least..=most).contains(&len(it))).min_by_key(len),
            ),
            Self::Where(min_len, wanted) => from(min_len).filter(|(it, _)| wanted(it)).collect(),
        }
    }
}

impl std::fmt::Debug for Pick<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Pick")
    }
}
