//! Plain and pinned memory, and questions about pointers.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::{HostCaching, LegacyHandle};

use crate::machine::*;

const NOT_FOUND: Status = Status(500);

#[derive(Clone, Copy)]
#[repr(C)]
struct IpcHandle([u8; 64]);

fn alloc(machine: &mut Machine, len: usize) -> Result<u64> {
    current_context()?;
    require(len > 0)?;
    machine.check_no_capture(true)?;
    let memory = machine.gpu.device.alloc(len)?;
    Ok(machine.add(memory.ptr(), len, Memory::Plain(memory)))
}

fn alloc_pinned(machine: &mut Machine, len: usize, flags: u32) -> Result<u64> {
    current_context()?;
    require(flags < 8)?;
    if len == 0 {
        return Ok(0);
    }
    machine.check_no_capture(true)?;
    let memory = machine.gpu.device.alloc_pinned(len, HostCaching::Cached)?;
    Ok(machine.add(memory.as_ptr() as u64, len, Memory::Pinned(memory, flags | 2)))
}

fn free(machine: &mut Machine, ptr: u64, wanted: impl Fn(&Memory) -> bool) -> Result {
    if ptr == 0 {
        return Ok(());
    }
    machine.check_no_capture(true)?;
    match machine.take(ptr, wanted)?.memory {
        Memory::Plain(mut memory) => machine.wait().and_then(|()| Ok(memory.free()?)),
        Memory::Pinned(mut memory, _) | Memory::Registered(mut memory) => {
            machine.wait().and_then(|()| Ok(memory.free()?))
        }
        Memory::Opened(mut memory) => Ok(memory.close()?),
        Memory::Ordered(..) | Memory::OfGraph(_) => Ok(()),
    }
}

/// A `CUpointer_attribute`, and how many bytes it has.
fn attribute(machine: &Machine, attribute: c_int, ptr: u64) -> Result<(u64, usize)> {
    let mapping = machine.mappings.range(..=ptr).next_back();
    let mapped = mapping
        .filter(|(start, it)| ptr - **start < it.size() as u64)
        .map(|(at, it)| (*at, it.size(), 0));
    let allocation = machine.around(ptr);
    let (start, len, id) =
        allocation.map(|(at, it)| (at, it.len, it.id)).or(mapped).ok_or(INVALID_VALUE)?;
    let memory = allocation.map(|(_, it)| &it.memory);
    Ok(match (attribute, memory) {
        (2, Some(Memory::Pinned(..) | Memory::Registered(_))) => (1, 4),
        (2, _) => (2, 4),
        (3, _) => (ptr, 8),
        (7, _) => (id, 8),
        (8 | 9, _) => (0, 4),
        (10, memory) => (matches!(memory, Some(Memory::Plain(_))).into(), 4),
        (11, _) => (start, 8),
        (12, _) => (len as u64, 8),
        (17, Some(Memory::Ordered(_, pool))) => (*pool as u64, 8),
        (17, _) => (0, 8),
        _ => return Err(NOT_SUPPORTED),
    })
}

export! { machine;
    fn cuMemAlloc_v2(out: *mut u64, len: usize) {
        require(!out.is_null())?;
        put(out, alloc(machine, len)?)?
    }
    fn cuMemAllocPitch_v2(out: *mut u64, pitch: *mut usize, width: usize, height: usize, element: u32) {
        require([4, 8, 16].contains(&element))?;
        put(pitch, width.next_multiple_of(512))?;
        put(out, alloc(machine, *pitch * height)?)?
    }
    fn cuMemFree_v2(ptr: u64) { free(machine, ptr, |it| matches!(it, Memory::Plain(_) | Memory::Ordered(..)))? }
    fn cuMemHostAlloc(out: *mut u64, len: usize, flags: u32) { put(out, alloc_pinned(machine, len, flags)?)? }
    fn cuMemAllocHost_v2(out: *mut u64, len: usize) { put(out, alloc_pinned(machine, len, 0)?)? }
    fn cuMemFreeHost(ptr: u64) { free(machine, ptr, |it| matches!(it, Memory::Pinned(..)))? }
    fn cuMemHostRegister_v2(ptr: *mut u8, len: usize, _: u32) {
        let range = NonNull::slice_from_raw_parts(NonNull::new(ptr).ok_or(INVALID_VALUE)?, len);
        let memory = machine.gpu.device.register_host(range, Arc::new(()))?;
        machine.add(ptr as u64, len, Memory::Registered(memory))
    }
    fn cuMemHostUnregister(ptr: u64) { free(machine, ptr, |it| matches!(it, Memory::Registered(_)))? }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        current_context()?;
        let info = machine.gpu.device.memory_info()?;
        // Either may be null.
        let _ = (put(free, info.free), put(total, info.total));
    }
    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut u64, ptr: u64) {
        let [first, bytes] = [11, 12].map(|it| attribute(machine, it, ptr).map_err(|_| NOT_FOUND));
        let _ = (put(start, first?.0), put(len, bytes?.0));
    }
    fn cuPointerGetAttribute(out: *mut u8, which: c_int, ptr: u64) {
        let (value, len) = attribute(machine, which, ptr)?;
        out.copy_from(value.to_le_bytes().as_ptr(), len)
    }
    fn cuPointerGetAttributes(count: u32, which: *const c_int, outs: *const *mut u8, ptr: u64) {
        for index in 0..count as usize {
            let (value, len) = attribute(machine, *which.add(index), ptr).unwrap_or((0, 4));
            (*outs.add(index)).copy_from(value.to_le_bytes().as_ptr(), len);
        }
    }
    fn cuMemHostGetFlags(out: *mut u32, ptr: u64) {
        let Some((_, Allocation { memory: Memory::Pinned(_, flags), .. })) = machine.around(ptr) else {
            return Err(INVALID_VALUE);
        };
        put(out, *flags)?
    }
    fn cuMemHostGetDevicePointer_v2(out: *mut u64, ptr: u64, _: u32) {
        require(attribute(machine, 2, ptr)?.0 == 1).and(put(out, ptr))?
    }

    fn cuIpcGetMemHandle(out: *mut [u8; 64], ptr: u64) {
        let Some((_, Allocation { memory: Memory::Plain(memory), .. })) = machine.around(ptr) else {
            return Err(INVALID_VALUE);
        };
        put(out, memory.legacy_handle()?.to_bytes())?
    }
    fn cuIpcOpenMemHandle_v2(out: *mut u64, handle: IpcHandle, _: u32) {
        let memory = machine.gpu.device.open_legacy(LegacyHandle::from_bytes(handle.0))?;
        put(out, machine.add(memory.ptr(), memory.size(), Memory::Opened(memory)))?
    }
    fn cuIpcCloseMemHandle(ptr: u64) { free(machine, ptr, |it| matches!(it, Memory::Opened(_)))? }
}
