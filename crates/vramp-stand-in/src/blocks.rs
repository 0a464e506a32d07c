//! The live blocks that vramp has served, by their pointers.

use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;

use device_cache::Buffer;
use gpu_sys::{PointerTable, StreamId};
use numa_host::PinnedBuffer;

use crate::pools::Pool;

/// Device and host pointers share one address space.
pub static BLOCKS: LazyLock<PointerTable<Block>> = LazyLock::new(PointerTable::default);

pub struct Block {
    pub ptr: u64,
    /// The bytes that were asked for.
    pub len: usize,
    pub ordinal: c_int,
    /// `CU_POINTER_ATTRIBUTE_BUFFER_ID`, once it has been asked for.
    pub id: Option<u64>,
    pub memory: Memory,
}

pub enum Memory {
    /// From `cuMemAlloc` or `cuMemAllocPitch`.
    Plain {
        buffer: Buffer,
        is_exported: bool,
    },
    /// From a pool. It has no buffer any more if it has outlived a reset of its device, as such memory does.
    Ordered {
        buffer: Option<Buffer>,
        pool: &'static Pool,
        /// The stream whose shortcut has served it, on which a free makes no driver call.
        hit_on: Option<StreamId>,
    },
    Pinned {
        _buffer: Box<PinnedBuffer<u8>>,
        flags: c_uint,
    },
}

impl Block {
    #[inline(always)]
    pub fn insert(ptr: u64, len: usize, ordinal: c_int, memory: Memory) -> u64 {
        BLOCKS.insert(ptr, Self { ptr, len, ordinal, id: None, memory });
        ptr
    }

    /// Undoes its removal from the table.
    pub fn put_back(self) {
        BLOCKS.insert(self.ptr, self);
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.memory, Memory::Pinned { .. })
    }
}
