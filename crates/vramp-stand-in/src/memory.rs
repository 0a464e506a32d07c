//! `cuMemAlloc`, `cuMemAllocPitch` and `cuMemFree`.
//!
//! Here and in the other modules that serve calls, a result of `None` leaves the call to the driver.

use std::ffi::{c_int, c_uint};

use device_cache::ErrorKind;

use crate::blocks::{BLOCKS, Block, Memory};
use crate::contexts;
use crate::device::DeviceState;
use crate::driver::{self, Handle, INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, Status, fetch, real};
use crate::process::{self, Process};

pub fn alloc(len: usize) -> Option<Result<u64, Status>> {
    contexts::with_current(|process, device| alloc_in(process, device, len))
}

/// The pointer and the pitch.
pub fn alloc_pitched(
    width: usize,
    height: usize,
    element: c_uint,
) -> Option<Result<(u64, usize), Status>> {
    const TEXTURE_ALIGNMENT: c_int = 14;
    if ![4, 8, 16].contains(&element) {
        return None;
    }
    contexts::with_current(|process, device| {
        // SAFETY: it writes an integer.
        let ask =
            |out| unsafe { real!(cuDeviceGetAttribute(out, TEXTURE_ALIGNMENT, device.ordinal)) };
        let pitch = width.checked_next_multiple_of(fetch::<c_int>(ask)? as usize)?;
        Some(alloc_in(process, device, pitch.checked_mul(height)?)?.map(|ptr| (ptr, pitch)))
    })
}

fn alloc_in(process: &Process, device: &DeviceState, len: usize) -> Option<Result<u64, Status>> {
    if len == 0 || process.has_captures() {
        return None;
    }
    Some(answer(device.with_room(|| device.alloc_plain(len)))?.map(|buffer| {
        device.plain_used.add(len as u64);
        Block::insert(
            buffer.ptr(),
            len,
            device.ordinal,
            Memory::Plain { buffer, is_exported: false },
        )
    }))
}

/// Only a refusal is ours to give. For any other failure, the driver knows the right code.
#[inline(always)]
pub fn answer<T>(outcome: device_cache::Result<T>) -> Option<Result<T, Status>> {
    match outcome {
        Ok(value) => Some(Ok(value)),
        Err(error) => {
            matches!(error.kind(), ErrorKind::OutOfMemory(_)).then_some(Err(OUT_OF_MEMORY))
        }
    }
}

pub fn free(ptr: u64) -> Option<Status> {
    let process = &*process::read_if_used()?;
    let Some(block) = BLOCKS.remove(ptr) else { return unknown(process, ptr) };
    let status = match (&block.memory, process.device(block.ordinal)) {
        (Memory::Plain { .. }, Some(device)) => wait_as_a_free_does(process, device.context),
        // The driver does not wait for these: the caller knows that their work has finished.
        (Memory::Ordered { .. }, _) => SUCCESS,
        _ => INVALID_VALUE,
    };
    if status != SUCCESS {
        block.put_back();
        return Some(status);
    }
    process.uncount(&block);
    if let (Memory::Plain { buffer, is_exported }, Some(device)) =
        (block.memory, process.device(block.ordinal))
    {
        // Another process may still have it open, and the driver keeps it for that one.
        if is_exported {
            device.retire(buffer, !process.has_captures());
        } else {
            drop(buffer);
            device.limit_idle_plain();
        }
    }
    Some(SUCCESS)
}

/// The driver must not free memory that a cache holds, as it would for a second free of one pointer.
pub fn unknown(process: &Process, ptr: u64) -> Option<Status> {
    process.has_cached(ptr).then_some(INVALID_VALUE)
}

/// A real free also waits for other contexts that can use the memory, and has rules of its own during a
/// capture. So in those cases, one is made.
fn wait_as_a_free_does(process: &Process, context: Handle) -> Status {
    // SAFETY: none takes a pointer but the one that is allocated here.
    driver::in_context(context, || unsafe {
        if !process.has_captures() && !process.shares_device_memory {
            return real!(cuCtxSynchronize());
        }
        match driver::relaxed(|| fetch::<u64>(|out| real!(cuMemAlloc_v2(out, 1_usize)))) {
            Some(ptr) => free_or_clean_up(|| real!(cuMemFree_v2(ptr))),
            // Freeing pinned memory waits too, and needs no room on a full device.
            None => wait_by_freeing_pinned(),
        }
    })
}

pub fn wait_by_freeing_pinned() -> Status {
    // SAFETY: neither takes a pointer but the one that is allocated here.
    unsafe {
        let mut ptr = 0_usize;
        match driver::relaxed(|| real!(cuMemHostAlloc(&raw mut ptr, 1_usize, 0 as c_uint))) {
            SUCCESS => free_or_clean_up(|| real!(cuMemFreeHost(ptr))),
            failure => failure,
        }
    }
}

/// The status is the first attempt's, which a capture may forbid.
fn free_or_clean_up(free: impl Fn() -> Status) -> Status {
    let status = free();
    if status != SUCCESS {
        driver::relaxed(free);
    }
    status
}
