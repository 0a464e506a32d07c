//! Sizes, alignment, and the classes of block.

use vramp_placement::{Block, Heap, Search};

use crate::{ErrorKind, Result};

/// Every buffer starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const MAX_SMALL: u64 = MIB;
/// Far above any device, and low enough that sums of a few sizes cannot overflow.
pub(crate) const MAX_LEN: u64 = 1 << 60;

/// Small blocks live apart, so that a long-lived one does not cut a large hole in two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Small,
    Large,
    /// Segments that are never split. A hit never looks at these.
    Whole,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Whole];

    #[inline(always)]
    pub fn of(size: u64) -> Self {
        if size <= MAX_SMALL { Self::Small } else { Self::Large }
    }
}

/// One value for each class.
#[derive(Debug, Default)]
pub(crate) struct ByClass<T>(pub [T; 3]);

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

/// What a buffer of `len` bytes occupies. `len` is at most `MAX_LEN`.
#[inline(always)]
pub(crate) fn size_for(len: usize) -> u64 {
    (len as u64 + (ALIGNMENT as u64 - 1)) & !(ALIGNMENT as u64 - 1)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub size: u64,
    pub align: u64,
}

impl Request {
    pub fn new(len: usize, align: usize) -> Result<Self> {
        if !align.is_power_of_two() {
            return Err(ErrorKind::BadAlignment(align).into());
        }
        if len.saturating_add(align) as u64 > MAX_LEN {
            return Err(ErrorKind::SizeOverflow(len).into());
        }
        Ok(Self { size: size_for(len), align: align.max(ALIGNMENT) as u64 })
    }

    pub fn unaligned(size: u64) -> Self {
        Self { size, align: ALIGNMENT as u64 }
    }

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
