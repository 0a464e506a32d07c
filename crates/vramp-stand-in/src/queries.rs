//! Questions about memory, which the driver would answer for a cache's segments and not for the blocks.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::blocks::{BLOCKS, Block, Memory};
use crate::driver::{self, Handle, NOWHERE};
use crate::pools::{Pool, RELEASE_THRESHOLD};
use crate::process;

/// What the driver cannot know of a live block.
#[derive(Clone, Copy)]
pub struct Facts {
    pub start: u64,
    pub len: usize,
    id: u64,
    pool: Option<Handle>,
    pub pinned_flags: Option<c_uint>,
}

/// The pointer to ask the driver about, and what to correct in its answer.
pub fn look_up(ptr: u64) -> (u64, Option<Facts>) {
    let Some(process) = process::read_if_used() else { return (ptr, None) };
    match BLOCKS.around(ptr, |block| block.len, Facts::of) {
        None if process.has_cached(ptr) => (NOWHERE, None),
        facts => (ptr, facts),
    }
}

/// The same for `cuIpcGetMemHandle`, after which the block's memory must not be used again.
pub fn export(ptr: u64) -> u64 {
    let mark = |block: &mut Block| {
        if let Memory::Plain { is_exported, .. } = &mut block.memory {
            *is_exported = true;
        }
    };
    process::read_if_used().and_then(|_reading| BLOCKS.around(ptr, |block| block.len, mark));
    look_up(ptr).0
}

impl Facts {
    fn of(block: &mut Block) -> Self {
        /// The driver's own ids count up from a small number.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 48);
        let id = *block.id.get_or_insert_with(|| NEXT_ID.fetch_add(1, Relaxed));
        let (pool, pinned_flags) = match &block.memory {
            Memory::Plain { .. } => (None, None),
            Memory::Ordered { pool, .. } => (Some(pool.handle.load(Relaxed)), None),
            Memory::Pinned { flags, .. } => (None, Some(*flags)),
        };
        Self { start: block.ptr, len: block.len, id, pool, pinned_flags }
    }

    /// The value of a `CUpointer_attribute`, if the driver's would be wrong. Each of these has 64 bits.
    pub fn attribute(&self, attribute: c_int) -> Option<u64> {
        const BUFFER_ID: c_int = 7;
        const RANGE_START_ADDR: c_int = 11;
        const RANGE_SIZE: c_int = 12;
        const MEMPOOL_HANDLE: c_int = 17;
        match attribute {
            BUFFER_ID => Some(self.id),
            RANGE_START_ADDR => Some(self.start),
            RANGE_SIZE => Some(self.len as u64),
            MEMPOOL_HANDLE => self.pool.map(|handle| handle as u64),
            _ => None,
        }
    }
}

/// Corrects the free bytes that `cuMemGetInfo` has given: idle cache is free, and what a limit forbids is not.
pub fn free_bytes(free: usize) -> Option<usize> {
    let process = process::read_if_used()?;
    let device = process.device_of(driver::current_context()?)?;
    let (reserved, idle) = device.reserved_and_idle();
    let within_limit = device.limit.map_or(usize::MAX, |limit| limit.saturating_sub(reserved));
    Some(free.min(within_limit) + idle)
}

const RESERVED_CURRENT: c_int = 5;
const RESERVED_HIGH: c_int = 6;
const USED_CURRENT: c_int = 7;
const USED_HIGH: c_int = 8;

/// Adds our blocks to a `CUmemPool_attribute` that the driver has written.
///
/// # Safety
/// `value` must point to that attribute.
pub unsafe fn correct_pool_attribute(pool: &Pool, attribute: c_int, value: *mut c_void) {
    let ours = match attribute {
        RESERVED_CURRENT => pool.reserved(),
        RESERVED_HIGH => pool.peak_reserved(),
        USED_CURRENT => pool.used.now(),
        USED_HIGH => pool.used.peak(),
        _ => return,
    };
    // SAFETY: each of those has 64 bits.
    unsafe { *value.cast::<u64>() += ours };
}

/// Follows the setting of one.
///
/// # Safety
/// As for `correct_pool_attribute`.
pub unsafe fn set_pool_attribute(pool: &Pool, attribute: c_int, value: *const c_void) {
    match attribute {
        // SAFETY: it has 64 bits.
        RELEASE_THRESHOLD => pool.keeps.store(unsafe { *value.cast() }, Relaxed),
        USED_HIGH => pool.used.reset_peak(),
        _ => {}
    }
}
