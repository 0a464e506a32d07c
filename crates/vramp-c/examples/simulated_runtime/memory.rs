//! Plain memory, fills and copies.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::slice;
use std::sync::Mutex;

use gpu_sys::{LegacyHandle, OpenedMemory, PlainMemory};

use crate::streams::{cudaStreamSynchronize, stream};
use crate::{device, export, lock};

const TO_DEVICE: c_int = 1;
const TO_HOST: c_int = 2;

static ALLOCATIONS: Mutex<Vec<PlainMemory>> = Mutex::new(Vec::new());
static OPENED: Mutex<Vec<OpenedMemory>> = Mutex::new(Vec::new());

/// A `cudaIpcMemHandle_t`, which is passed by value.
#[repr(C)]
pub(crate) struct IpcHandle([u8; 64]);

fn is_pinned(ptr: *const c_void) -> bool {
    unsafe { vramp::vramp_host_find(ptr, null_mut(), null_mut()) == vramp::Status::Ok }
}

export! {
    fn cudaMalloc(ptr: *mut u64, len: usize) {
        let memory = device()?.alloc(len)?;
        *ptr = memory.ptr();
        lock(&ALLOCATIONS).push(memory)
    }
    fn cudaFree(ptr: u64) {
        lock(&ALLOCATIONS).extract_if(.., |it| it.ptr() == ptr).try_for_each(|mut it| it.free())?
    }
    fn cudaIpcGetMemHandle(handle: *mut IpcHandle, ptr: u64) {
        (*handle).0 = device()?.legacy_handle(ptr)?.to_bytes()
    }
    fn cudaIpcOpenMemHandle(ptr: *mut u64, handle: IpcHandle, _: u32) {
        let memory = device()?.open_legacy(LegacyHandle::from_bytes(handle.0))?;
        *ptr = memory.ptr();
        lock(&OPENED).push(memory)
    }
    fn cudaIpcCloseMemHandle(ptr: u64) {
        lock(&OPENED).extract_if(.., |it| it.ptr() == ptr).take(1).try_for_each(|mut it| it.close())?
    }
    fn cudaMemsetAsync(ptr: u64, value: c_int, len: usize, handle: *mut c_void) {
        stream(handle)?.fill(ptr, len, value as u8)?
    }
    fn cudaMemcpyAsync(dst: *mut c_void, src: *mut c_void, len: usize, kind: c_int, handle: *mut c_void) {
        let (stream, to, from) = (stream(handle)?, dst as u64, src as u64);
        match kind {
            TO_DEVICE if is_pinned(src) => stream.upload_pinned(to, src.cast(), len)?,
            TO_DEVICE => stream.upload(to, slice::from_raw_parts(src.cast(), len))?,
            TO_HOST if is_pinned(dst) => stream.download_pinned(from, dst.cast(), len)?,
            TO_HOST => stream.download(from, slice::from_raw_parts_mut(dst.cast(), len))?,
            _ => stream.copy(to, from, len)?,
        }
    }
    fn cudaMemcpy(dst: *mut c_void, src: *mut c_void, len: usize, kind: c_int) {
        return Ok(match cudaMemcpyAsync(dst, src, len, kind, null_mut()) {
            // As in CUDA, a copy within the device is only queued.
            0 if matches!(kind, TO_DEVICE | TO_HOST) => cudaStreamSynchronize(null_mut()),
            code => code,
        })
    }
    // Such memory is still copied as if it were pageable.
    fn cudaHostRegister(_: *mut c_void, _: usize, _: u32) {}
    fn cudaHostUnregister(_: *mut c_void) {}
    fn cudaPointerGetAttributes(kind: *mut c_int, ptr: *const c_void) { *kind = is_pinned(ptr).into() }
}
