//! Lists of free ranges in address order, from which a stitched block is made.

use std::ops::Range;

use crate::heap::{BlockId, FreeRange, Heap};
use crate::request::{MIB, ReclaimLevel};

/// Past this many holes, more would only slow a miss if they are short, or if those before them
/// hold the request several times.
const ENOUGH_HOLES: usize = 256;
/// A hole with fewer bytes than this is short.
const MIN_LONG_HOLE: u64 = MIB;

/// A free range, by its primary addresses.
pub(crate) trait Hole {
    fn range(&self) -> Range<u64>;

    fn size(&self) -> u64 {
        self.range().end - self.range().start
    }
}

impl Hole for Range<u64> {
    fn range(&self) -> Range<u64> {
        self.clone()
    }
}

impl Hole for FreeRange {
    fn range(&self) -> Range<u64> {
        self.start..self.end()
    }
}

/// As many of `longest_first` as may help to place `len` bytes.
pub(crate) fn enough_of<H: Hole>(
    longest_first: impl Iterator<Item = H>,
    len: u64,
    level: ReclaimLevel,
) -> impl Iterator<Item = H> {
    let (mut count, mut total) = (0, 0);
    longest_first.take_while(move |hole| {
        let is_of_no_use = total >= 4 * len || hole.size() < MIN_LONG_HOLE;
        let is_enough = level == ReclaimLevel::Usual && count >= ENOUGH_HOLES && is_of_no_use;
        (count, total) = (count + 1, total + hole.size());
        !is_enough
    })
}

/// The free parts of `range`, in order.
pub(crate) fn free_within(
    holes: &[impl Hole],
    range: Range<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let first = holes.partition_point(|hole| hole.range().end <= range.start);
    (holes[first..].iter().map(Hole::range))
        .take_while(move |hole| hole.start < range.end)
        .map(move |hole| hole.start.max(range.start)..hole.end.min(range.end))
}

/// Free ranges of a stream's heap that count as used for a while. The pool can then call the driver
/// without that stream's lock, and no hit takes them meanwhile. They must be put back, or carved.
#[derive(Default)]
pub(crate) struct ClaimedHoles(Vec<FreeRange>);

impl ClaimedHoles {
    /// Claims the longest free ranges, which may help to place `len` bytes.
    pub fn claim(heap: &mut Heap, len: u64, level: ReclaimLevel) -> Self {
        let ranges = heap.free_ranges(if level == ReclaimLevel::Usual { MIN_LONG_HOLE } else { 0 });
        let mut holes: Vec<_> = enough_of(ranges, len, level).collect();
        holes.sort_unstable_by_key(|hole| hole.start);
        holes.iter().for_each(|hole| heap.claim(hole.id));
        Self(holes)
    }

    pub fn as_slice(&self) -> &[FreeRange] {
        &self.0
    }

    pub fn put_back(&mut self, heap: &mut Heap) {
        self.carve(heap, Vec::new());
    }

    /// Keeps `pieces` as blocks in use, and frees the rest. Each lies in a hole, and none overlap.
    pub fn carve(&mut self, heap: &mut Heap, mut pieces: Vec<Range<u64>>) -> Vec<BlockId> {
        pieces.sort_unstable_by_key(|piece| piece.start);
        let mut blocks = Vec::with_capacity(pieces.len());
        let mut pieces = pieces.into_iter().peekable();
        for hole in self.0.drain(..) {
            let mut rest = Some(hole.id);
            while let Some(id) = rest
                && let Some(piece) = pieces.next_if(|piece| piece.start < hole.end())
            {
                rest = (piece.end < hole.end()).then(|| heap.split(id, piece.end));
                blocks.push(heap.shrink(id, piece, &hole));
            }
            if let Some(id) = rest {
                heap.put_back(id, &hole);
            }
        }
        blocks
    }
}
