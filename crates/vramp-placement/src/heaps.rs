//! One stream's heaps, which serve a request without the pool if they have room.

use crate::heap::{Block, BlockId, Heap, Search};
use crate::recent::Recent;
use crate::request::{ByClass, Class, Request};

/// A heap for each class, and the small blocks that were freed last. Index it by [`Class`].
///
/// Those recent blocks count as used in their heap until they are [flushed](Self::flush_recent).
#[derive(Debug)]
pub struct Heaps {
    by_class: ByClass<Heap>,
    recent: Recent,
}

impl Default for Heaps {
    fn default() -> Self {
        Self { by_class: ByClass::default(), recent: Recent::new() }
    }
}

impl Heaps {
    /// Places `size` bytes, not zero, at the usual alignment. This is the cache's hit.
    #[inline(always)]
    pub fn alloc(&mut self, size: u64) -> Option<Block> {
        let class = Class::of(size);
        match if class == Class::Small { self.recent.take(size) } else { None } {
            Some(block) => Some(block),
            None => self.by_class[class].alloc(size),
        }
    }

    /// The same at any alignment.
    pub fn alloc_aligned(&mut self, request: Request) -> Option<Block> {
        let is_plain_small = request.class() == Class::Small && request.span() == request.size;
        let kept = is_plain_small.then(|| self.recent.take(request.size)).flatten();
        kept.or_else(|| request.place(&mut self.by_class[request.class()], Search::Quick))
    }

    /// Takes back a block of `size` bytes. `now` gives the stream's present stamp.
    #[inline(always)]
    pub fn free(&mut self, block: Block, size: u64, now: impl FnOnce() -> u64) {
        match Class::of(size) {
            Class::Small if self.recent.keep(block, size) => {}
            Class::Small => self.flush_and_free(block.id, now()),
            class => self.by_class[class].free(block.id, now()),
        }
    }

    #[cold]
    fn flush_and_free(&mut self, block: BlockId, stamp: u64) {
        self.flush_recent(stamp);
        self.by_class[Class::Small].free(block, stamp);
    }

    /// Frees the recent blocks in their heap, which then shows all idle small memory.
    pub fn flush_recent(&mut self, stamp: u64) {
        self.recent.flush(&mut self.by_class[Class::Small], stamp);
    }

    /// The recent blocks.
    pub fn recent_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.recent.blocks()
    }

    /// Their bytes.
    pub fn recent_bytes(&self) -> u64 {
        self.recent.bytes()
    }

    /// The heaps.
    pub fn all(&self) -> &ByClass<Heap> {
        &self.by_class
    }
}

impl std::ops::Index<Class> for Heaps {
    type Output = Heap;

    #[inline(always)]
    fn index(&self, class: Class) -> &Heap {
        &self.by_class[class]
    }
}

impl std::ops::IndexMut<Class> for Heaps {
    #[inline(always)]
    fn index_mut(&mut self, class: Class) -> &mut Heap {
        &mut self.by_class[class]
    }
}
