//! The pinned segments, and the blocks in them. Nothing here calls the driver.

use std::collections::BTreeMap;

use gpu_sys::PinnedMemory;
use vramp_placement::{BlockId, Extent, Heap, Search};

use crate::ALIGNMENT;
use crate::memory::HUGE_PAGE;

const MAX_SMALL: usize = 256 << 10;
/// Blocks of at least this size start at a multiple of it, which `O_DIRECT` may need.
pub(super) const PAGE_ALIGNMENT: usize = 4096;

/// A program of varied sizes has segments of this many lengths. It also has as many live blocks, or keeps replacing them.
const MANY_BLOCKS: usize = 4;
/// The spare room of a segment is at most this long, and holds at most this many blocks like its first.
const MAX_SPARE: usize = 512 << 20;
const MAX_SPARE_BLOCKS: usize = 8;

/// Small blocks have segments of their own, so that none keeps a long segment pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Small,
    Large,
}

impl Class {
    #[inline(always)]
    pub fn of(len: usize) -> Self {
        if len <= MAX_SMALL { Self::Small } else { Self::Large }
    }

    /// The size of a block for `len` bytes, which is at most `isize::MAX`.
    #[inline(always)]
    pub fn round(self, len: usize) -> usize {
        let mask = if self == Self::Small { ALIGNMENT } else { PAGE_ALIGNMENT } - 1;
        (len + mask) & !mask
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub id: BlockId,
    pub class: Class,
    pub address: usize,
    pub size: usize,
}

pub(super) struct Segment {
    pub memory: PinnedMemory,
    class: Class,
    /// It has been idle while a somewhat longer block was wanted.
    is_outgrown: bool,
}

#[derive(Default)]
pub(super) struct Store {
    heaps: [Heap; 2],
    segments: BTreeMap<usize, Segment>,
    /// The bytes of the large blocks that have come back lately. Each new segment halves it, and unpinning clears it.
    returned_bytes: usize,
}

impl Segment {
    pub fn new(memory: PinnedMemory, class: Class) -> Self {
        Self { memory, class, is_outgrown: false }
    }
}

impl Store {
    pub fn holds(&self, address: usize) -> bool {
        let below = self.segments.range(..=address).next_back();
        below.is_some_and(|(start, segment)| address - start < segment.memory.size())
    }

    pub fn take(&mut self, class: Class, len: usize, search: Search) -> Option<Block> {
        let (heap, size) = (&mut self.heaps[class as usize], class.round(len));
        let align = if size < PAGE_ALIGNMENT { ALIGNMENT } else { PAGE_ALIGNMENT };
        let block = heap.alloc_at_multiple(size as u64, align as u64, ALIGNMENT as u64, search)?;
        Some(Block { id: block.id, class, address: block.start as usize, size })
    }

    pub fn put(&mut self, block: Block) {
        if block.class == Class::Large {
            self.returned_bytes = self.returned_bytes.saturating_add(block.size);
        }
        self.heaps[block.class as usize].free(block.id, 0);
    }

    pub fn add(&mut self, segment: Segment) {
        let (start, len) = (segment.memory.as_ptr().expose_provenance(), segment.memory.size());
        // One copy cannot span two registrations, so each is a region of its own.
        let extent =
            Extent { start: start as u64, len: len as u64, stamp: 0, region: start as u64 };
        self.heaps[segment.class as usize].attach(extent);
        self.segments.insert(start, segment);
        self.returned_bytes /= 2;
    }

    fn is_whole_segment(&self, address: usize, size: usize) -> bool {
        self.segments.get(&address).is_some_and(|segment| segment.memory.size() == size)
    }

    /// Removes a segment that holds no block, a long one if it can.
    pub fn remove_idle(&mut self) -> Option<Segment> {
        let both = [Class::Large, Class::Small].into_iter();
        let (class, range) =
            both.filter_map(|class| Some((class, self.idle(class, 0).next()?))).next()?;
        let heap = &mut self.heaps[class as usize];
        heap.claim(range.id);
        self.returned_bytes = 0;
        self.segments.remove(&(heap.detach(range.id).start as usize))
    }

    /// How long a new segment for a block of `size` should be.
    ///
    /// A large block gets exactly its size. But segments never merge, so one of that size is of little
    /// use to other sizes, and two kinds of program get spare room.
    pub fn segment_len(&mut self, class: Class, size: usize) -> usize {
        if class == Class::Small {
            return HUGE_PAGE;
        }
        let large = self.segments.values().filter(|it| it.class == class);
        let lengths = Vec::from_iter(large.map(|it| it.memory.size()));
        let idle = self.heaps[class as usize].free_len() as usize;
        let live = lengths.iter().sum::<usize>() - idle;
        let (is_one_of_many, replaces_blocks) =
            (live / MANY_BLOCKS >= size, self.returned_bytes >= live);
        // Blocks that come and go leave holes, however few they are.
        let wanted_idle = match replaces_blocks {
            true if live >= size => (live / 20).saturating_add(size.saturating_mul(3)),
            false if is_one_of_many => live / 5,
            _ => 0,
        };
        let for_varied = spare_for_varied_sizes(size, lengths, wanted_idle.saturating_sub(idle));
        let for_creeping = if is_one_of_many { 0 } else { self.spare_for_creeping_size(size) };
        size.saturating_add(for_varied.max(for_creeping))
    }

    /// A request that creeps up would leave a segment behind at every step. So a new segment gets the
    /// size of one outgrown segment on top, and each of those counts once.
    fn spare_for_creeping_size(&mut self, size: usize) -> usize {
        let starts = Vec::from_iter(self.idle(Class::Large, size / 2).map(|it| it.start as usize));
        let outgrown = starts.into_iter().find_map(|start| {
            let segment = self.segments.get_mut(&start)?;
            (!std::mem::replace(&mut segment.is_outgrown, true)).then(|| segment.memory.size())
        });
        outgrown.unwrap_or(0)
    }

    fn idle(
        &self,
        class: Class,
        min_len: usize,
    ) -> impl Iterator<Item = vramp_placement::FreeRange> {
        let free = self.heaps[class as usize].free_ranges(min_len as u64);
        free.filter(|range| self.is_whole_segment(range.start as usize, range.len as usize))
    }
}

/// Blocks of varied sizes, such as a queue of batches, share segments, where their holes can merge. The
/// more is idle already, the less is added, so the cache stops growing.
fn spare_for_varied_sizes(size: usize, mut lengths: Vec<usize>, missing_idle: usize) -> usize {
    lengths.sort_unstable();
    lengths.dedup();
    if lengths.len() < MANY_BLOCKS || lengths.contains(&size) {
        return 0;
    }
    missing_idle.saturating_mul(2).min(size.saturating_mul(MAX_SPARE_BLOCKS)).min(MAX_SPARE)
}
