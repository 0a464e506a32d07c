//! A shard's free ranges, set aside while the pool calls the driver without the shard's lock.

use std::ops::Range;

use vramp_placement::{BlockId, FreeRange, Heap};

use super::Effort;
use crate::request::MIB;

/// Past this many holes, and several times the request, more would only slow a miss.
const ENOUGH_HOLES: usize = 256;

/// Claimed ranges in address order. They must be put back, or carved.
#[derive(Default)]
pub(super) struct Holes(Vec<FreeRange>);

impl Holes {
    /// Claims the longest free ranges, which may help to place `len` bytes.
    pub fn claim(heap: &mut Heap, len: u64, effort: Effort) -> Self {
        let (mut holes, mut total) = (Vec::new(), 0);
        for range in heap.free_ranges(if effort == Effort::Usual { MIB } else { 0 }) {
            if effort == Effort::Usual && holes.len() >= ENOUGH_HOLES && total >= 4 * len {
                break;
            }
            total += range.len;
            holes.push(range);
        }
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
            rest.into_iter().for_each(|id| heap.put_back(id, &hole));
        }
        blocks
    }
}
