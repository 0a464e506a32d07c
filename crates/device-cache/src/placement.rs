//! The memory that a pool has found for one buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use gpu_sys::{DevicePtr, PoolMemory, Stream};
use vramp_pages::{AliasUses, Charge};
use vramp_placement::policy::{Placed, Spilled};
use vramp_placement::{Block, BlockId, Class};

/// Tells live buffers apart. It is the buffer's address, unless that may be handed out again before
/// the free is counted, as an alias's or the driver's may. Then it is an odd number.
pub(crate) type Key = u64;

pub(crate) enum Placement {
    /// One block of a heap, as long as the request.
    Plain(Block),
    Other(Pieces),
}

/// Any buffer's memory.
pub(crate) struct Pieces {
    pub ptr: DevicePtr,
    pub key: Key,
    /// The bytes that it takes from the pool, and how many of them lie from `ptr` on.
    pub size: u64,
    pub capacity: u64,
    /// The heap that `blocks` are of.
    pub class: Class,
    pub blocks: Vec<BlockId>,
    /// Its other blocks, which are of the heap of `Class::Spilled`, and their share of `size`.
    pub spilled: Vec<BlockId>,
    pub spilled_bytes: u64,
    /// The alias mapping that joins the blocks, if the buffer is stitched.
    pub alias: Option<Arc<AliasUses>>,
    pub of_driver: Option<DriverBlock>,
}

/// One allocation from `cuMemAllocFromPoolAsync`.
pub(crate) struct DriverBlock {
    pub memory: PoolMemory,
    /// Its pool's count of frees.
    pub frees: Arc<AtomicUsize>,
    pub _charge: Charge,
}

impl Placement {
    pub fn large(placed: Placed<Arc<AliasUses>>, size: u64) -> Self {
        match placed {
            Placed::Block(block) => Self::Plain(block),
            Placed::Stitched { ptr, blocks, alias } => {
                Self::of_blocks((ptr, size), Class::Large, blocks, Some(alias))
            }
        }
    }

    pub fn spilled(placed: Spilled<Arc<AliasUses>>, size: u64) -> Self {
        let Spilled { ptr, on_device, on_host: spilled, host_bytes: spilled_bytes, alias } = placed;
        let on_device = Pieces::joined((ptr, size), Class::Large, on_device, alias);
        Self::Other(Pieces { spilled, spilled_bytes, ..on_device })
    }

    /// Blocks of the heap of `class`, which `alias` joins if they are several.
    pub fn of_blocks(
        (ptr, size): (DevicePtr, u64),
        class: Class,
        blocks: Vec<BlockId>,
        alias: Option<Arc<AliasUses>>,
    ) -> Self {
        Self::Other(Pieces::joined((ptr, size), class, blocks, alias))
    }

    /// A whole segment of `size` bytes.
    pub fn whole(block: Block, size: u64, align: u64) -> Self {
        let ptr = block.start.next_multiple_of(align);
        let capacity = size - (ptr - block.start);
        Self::Other(Pieces { capacity, ..Pieces::new(ptr, size, Class::Whole, vec![block.id]) })
    }

    pub fn of_driver(ptr: DevicePtr, size: u64, block: DriverBlock) -> Self {
        let (key, of_driver) = (odd_key(), Some(block));
        Self::Other(Pieces { key, of_driver, ..Pieces::new(ptr, size, Class::Whole, Vec::new()) })
    }

    /// How many of its bytes have been placed on the host.
    pub fn spilled_bytes(&self) -> u64 {
        if let Self::Other(pieces) = self { pieces.spilled_bytes } else { 0 }
    }
}

impl Pieces {
    pub fn plain(block: Block, size: u64) -> Self {
        Self::new(block.start, size, Class::of(size), vec![block.id])
    }

    /// Memory that takes nothing from the pool: none at all, a graph pool's, or other code's.
    pub fn uncounted(ptr: DevicePtr, capacity: u64) -> Self {
        Self { capacity, ..Self::new(ptr, 0, Class::Whole, Vec::new()) }
    }

    fn joined(
        (ptr, size): (DevicePtr, u64),
        class: Class,
        blocks: Vec<BlockId>,
        alias: Option<Arc<AliasUses>>,
    ) -> Self {
        let key = if alias.is_some() { odd_key() } else { ptr };
        Self { key, alias, ..Self::new(ptr, size, class, blocks) }
    }

    fn new(ptr: DevicePtr, size: u64, class: Class, blocks: Vec<BlockId>) -> Self {
        let (spilled, spilled_bytes, alias, of_driver) = Default::default();
        Self {
            ptr,
            key: ptr,
            size,
            capacity: size,
            class,
            blocks,
            spilled,
            spilled_bytes,
            alias,
            of_driver,
        }
    }
}

impl DriverBlock {
    /// Frees it behind all that `stream` has queued. With no stream, or if the call fails, the
    /// device frees it after its next synchronisation.
    pub fn release(mut self, stream: Option<&Stream>) {
        if let Some(Err(error)) = stream.map(|stream| self.memory.free_on(stream)) {
            tracing::warn!(%error, "free put off");
        }
        self.frees.fetch_add(1, Relaxed);
    }
}

fn odd_key() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(2, Relaxed)
}
