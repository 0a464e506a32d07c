//! What the policy needs to know of a stream and its pool.

use super::backing::{Attempt, Backing};
use crate::heap::Block;
use crate::heaps::Heaps;
use crate::pick::Pick;
use crate::request::{Class, ReclaimLevel, Request};
use crate::sizing;

/// One attempt to place a block.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// The block.
    pub request: Request,
    /// How hard to look.
    pub level: ReclaimLevel,
    /// The pool must not reserve more than this in all.
    pub limit: u64,
}

pub(super) type ErrorOf<S> = <<S as StreamMemory>::Backing as Backing>::Error;

/// The stream that asks for a block. The methods that have a default are about other streams.
pub trait StreamMemory {
    /// What makes its pool's pages.
    type Backing: Backing;

    /// That.
    fn backing(&self) -> &Self::Backing;

    /// The same.
    fn backing_mut(&mut self) -> &mut Self::Backing;

    /// Runs `body` on its heaps, with its present stamp. Other threads may change them between calls.
    fn with_heaps<T>(&self, body: impl FnOnce(&mut Heaps, u64) -> T) -> T;

    /// The bytes of its live blocks.
    fn allocated(&self) -> u64;

    /// How many blocks the whole pool has ever placed.
    fn allocations(&self) -> u64;

    /// The most bytes that the whole pool has had live, if `len` more are live now.
    fn demand_with(&self, len: u64) -> u64;

    /// The idle bytes in the small heaps of the whole pool.
    fn idle_small_bytes(&self) -> u64;

    /// Moves to its large heap what is picked of the small heaps whose memory it may use.
    fn take_from_small(&self, pick: Pick<'_>) -> Result<(), ErrorOf<Self>>;

    /// Returns about `bytes` of idle large pages to the driver, if that is safe without a wait.
    fn release_idle_large(&mut self, bytes: u64) -> Result<(), ErrorOf<Self>>;

    /// Whether streams pass memory to each other while it is plentiful.
    fn shares_memory(&self) -> bool {
        true
    }

    /// Moves the pool's ranges of class `from` that no stream holds to its heap of class `to`.
    fn take_unowned(&mut self, _from: Class, _to: Class) {}

    /// Moves to its heap of `class` all that other streams have finished with there.
    fn take_from_others(&mut self, _class: Class) -> Result<(), ErrorOf<Self>> {
        Ok(())
    }

    /// Places a large block in its own heap, or in what other streams have finished with.
    fn place_large_in_idle(&mut self, need: Need) -> Attempt<Block, ErrorOf<Self>> {
        let search = need.level.search();
        Ok(self.with_heaps(|heaps, _| need.request.place(&mut heaps[Class::Large], search)))
    }

    /// Places it in what they still use, if the settings make it wait rather than grow the pool.
    fn place_large_by_waiting(&mut self, _need: Need) -> Attempt<Block, ErrorOf<Self>> {
        Ok(None)
    }

    /// Places a small block in a range that another stream has finished with.
    fn place_small_in_others(&mut self, _need: Need) -> Attempt<Block, ErrorOf<Self>> {
        Ok(None)
    }
}

/// Up to how many reserved bytes the pool may grow freely for a request of `len`.
pub(super) fn relaxed_ceiling(stream: &impl StreamMemory, len: u64) -> u64 {
    sizing::relaxed_ceiling(stream.demand_with(len))
}
