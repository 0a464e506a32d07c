//! `cuMemHostAlloc` and `cuMemFreeHost`.

use std::ffi::c_uint;

use crate::blocks::{BLOCKS, Block, Memory};
use crate::driver::{self, INVALID_VALUE, SUCCESS, Status, real};
use crate::{contexts, memory, process};

/// With unified addressing, all pinned memory is portable and mapped, whatever the flags say.
const PORTABLE: c_uint = 1;
const DEVICE_MAP: c_uint = 2;
const WRITE_COMBINED: c_uint = 4;

pub fn alloc(len: usize, flags: c_uint) -> Option<Result<u64, Status>> {
    if len == 0 || flags & !(PORTABLE | DEVICE_MAP | WRITE_COMBINED) != 0 {
        return None;
    }
    contexts::with_current(|process, device| {
        let cache = &device.pinned[usize::from(flags & WRITE_COMBINED != 0)];
        let buffer = (!process.has_captures()).then(|| cache.alloc(len).ok())??;
        device.pinned_used.add(len as u64);
        let (ptr, flags) = (buffer.as_ptr() as u64, flags | DEVICE_MAP);
        Some(Ok(Block::insert(
            ptr,
            len,
            device.ordinal,
            Memory::Pinned { _buffer: buffer.into(), flags },
        )))
    })
}

pub fn free(ptr: u64) -> Option<Status> {
    let process = process::read_if_used()?;
    let Some(block) = BLOCKS.remove(ptr) else { return memory::unknown(&process, ptr) };
    let is_alone = !process.has_captures() && !process.shares_pinned_memory;
    let status = match process.device(block.ordinal).filter(|_| block.is_pinned()) {
        Some(device) if is_alone => {
            // SAFETY: it takes no argument.
            driver::in_context(device.context, || unsafe { real!(cuCtxSynchronize()) })
        }
        Some(device) => driver::in_context(device.context, memory::wait_by_freeing_pinned),
        None => INVALID_VALUE,
    };
    match status {
        SUCCESS => process.uncount(&block),
        _ => block.put_back(),
    }
    Some(status)
}
