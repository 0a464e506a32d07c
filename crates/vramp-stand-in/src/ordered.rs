//! `cuMemAllocAsync` and `cuMemFreeAsync`, where no shortcut serves them.

use std::sync::atomic::Ordering::Relaxed;

use crate::blocks::{BLOCKS, Block, Memory};
use crate::device::aligned;
use crate::driver::{self, Handle, SUCCESS, Status, real};
use crate::streams::with_stream;
use crate::{captures, late_frees, log, memory, shortcuts};

/// With no pool `named`, it is the current one of the stream's device.
pub fn alloc(len: usize, named: Option<Handle>, handle: Handle) -> Option<Result<u64, Status>> {
    with_stream(handle, |process, stream| {
        let stream = stream.filter(|_| len > 0 && !process.has_captures())?;
        let pool = match named {
            Some(named) => process.pools.get(&named).filter(|it| it.ordinal == stream.ordinal),
            None => process.device(stream.ordinal)?.current_pool.as_ref(),
        };
        let pool = *pool.filter(|pool| pool.is_served.load(Relaxed))?;
        if !log::is_kept() {
            shortcuts::remember(handle, stream, named, pool);
        }
        let request = || stream.instance.alloc(aligned(len));
        Some(memory::answer(process.device(stream.ordinal)?.with_room(request))?.map(|buffer| {
            pool.used.add(len as u64);
            let (ptr, buffer) = (buffer.ptr(), Some(buffer));
            Block::insert(ptr, len, stream.ordinal, Memory::Ordered { buffer, pool, hit_on: None })
        }))
    })
}

pub fn free(ptr: u64, handle: Handle) -> Option<Status> {
    with_stream(handle, |process, stream| {
        let Some(block) = BLOCKS.remove(ptr) else { return memory::unknown(process, ptr) };
        // A graph can free only its own allocations. The driver says so of any other pointer.
        if block.is_pinned() || process.has_captures() && captures::is_captured(handle) {
            block.put_back();
            // SAFETY: an address that is no allocation frees nothing.
            return Some(unsafe { real!(cuMemFreeAsync(driver::NOWHERE, handle)) });
        }
        let stream = stream.filter(|stream| stream.ordinal == block.ordinal);
        let is_exported = matches!(block.memory, Memory::Plain { is_exported: true, .. });
        // No cache can follow a stream of another device or context, or keep what another process has open.
        if stream.is_none() || is_exported {
            return Some(late_frees::free_behind(process, block, handle));
        }
        process.uncount(&block);
        let (buffer, instance) = match block.memory {
            Memory::Ordered { buffer, .. } => (buffer, &stream?.instance),
            Memory::Plain { buffer, .. } => {
                process.device(block.ordinal)?.has_freed_plain_early.store(true, Relaxed);
                (Some(buffer), &stream?.instance)
            }
            Memory::Pinned { .. } => unreachable!("it was put back"),
        };
        if let Some(buffer) = buffer.filter(|it| it.stream().id() != instance.stream().id()) {
            // SAFETY: the caller of `cuMemFreeAsync` promises that. It fails only for another device's stream.
            let _ = unsafe { buffer.free_behind(instance) };
        }
        Some(SUCCESS)
    })
}
