//! Sizes, alignment, and the classes of block.

use crate::heap::{Block, Heap, Search};

/// Every buffer starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;
/// The bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
pub(crate) const MAX_SMALL: u64 = MIB;
/// The longest request. It is far above any device, and low enough that sums of a few cannot overflow.
pub const MAX_LEN: u64 = 1 << 60;

/// Small blocks live apart, so that a long-lived one does not cut a large hole in two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Up to 1 MiB.
    Small,
    /// Longer.
    Large,
    /// Segments that are never split. A hit never looks at these.
    Whole,
    /// Pages that were made in host memory, for blocks of any size. A hit never looks at these either,
    /// so device memory is always preferred.
    Spilled,
}

impl Class {
    /// In the order of [`ByClass`].
    pub const ALL: [Self; 4] = [Self::Small, Self::Large, Self::Whole, Self::Spilled];

    /// The class of a block that is cut from a longer range.
    #[inline(always)]
    pub fn of(size: u64) -> Self {
        if size <= MAX_SMALL { Self::Small } else { Self::Large }
    }
}

/// One value for each class.
#[derive(Debug, Default)]
pub struct ByClass<T>(pub [T; Class::ALL.len()]);

impl<T> ByClass<T> {
    /// The values of all classes but [`Class::Spilled`].
    pub fn on_device(&self) -> &[T] {
        &self.0[..Class::Spilled as usize]
    }
}

impl<T> std::ops::Index<Class> for ByClass<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, class: Class) -> &T {
        &self.0[class as usize]
    }
}

impl<T> std::ops::IndexMut<Class> for ByClass<T> {
    #[inline(always)]
    fn index_mut(&mut self, class: Class) -> &mut T {
        &mut self.0[class as usize]
    }
}

/// What a buffer of `len` bytes occupies. `len` is at most [`MAX_LEN`].
#[inline(always)]
pub fn size_for(len: usize) -> u64 {
    (len as u64 + (ALIGNMENT as u64 - 1)) & !(ALIGNMENT as u64 - 1)
}

/// The shape of a block.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// A multiple of [`ALIGNMENT`].
    pub size: u64,
    /// A power of two, at least [`ALIGNMENT`].
    pub align: u64,
}

impl Request {
    /// A block that needs no more than the usual alignment.
    pub fn unaligned(size: u64) -> Self {
        Self { size, align: ALIGNMENT as u64 }
    }

    /// Small or large.
    pub fn class(self) -> Class {
        Class::of(self.size)
    }

    /// The length of a range that holds the request wherever the range starts.
    pub fn span(self) -> u64 {
        self.size + (self.align - ALIGNMENT as u64)
    }

    /// Places the request in a range of `heap`.
    pub fn place(self, heap: &mut Heap, search: Search) -> Option<Block> {
        heap.alloc_at_multiple(self.size, self.align, ALIGNMENT as u64, search)
    }
}

/// How hard an attempt looks for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum ReclaimLevel {
    /// It overlooks holes that are short or only just fit, and leaves small blocks their own pages.
    Usual,
    /// Memory is short, so it uses every idle byte.
    Thorough,
    /// A trim has not helped. So it even pins a segment for a small block, and takes the holes of
    /// streams that otherwise keep their memory.
    LastResort,
}

impl ReclaimLevel {
    /// How to search a heap.
    pub fn search(self) -> Search {
        if self == Self::Usual { Search::Quick } else { Search::Full }
    }
}
