//! Devices, and the calls that have nothing to do.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

use crate::{CURRENT_DEVICE, DEVICES, SIMULATOR, device, export};

/// The size of `cudaDeviceProp` in CUDA 13, and where its memory and its compute capability lie.
/// CUDA 12's is 24 bytes longer, and has both in the same places.
const PROPERTIES_LEN: usize = 1008;
const TOTAL_MEMORY_AT: usize = 288;
const CAPABILITY_AT: usize = 360;

const PRIMARY_CONTEXT: usize = 1;
const CREATED_CONTEXT: usize = 2;

thread_local!(static CONTEXT: Cell<usize> = const { Cell::new(0) });

fn enter(context: usize, ordinal: usize) {
    CONTEXT.set(context);
    CURRENT_DEVICE.set(ordinal);
    SIMULATOR.set_foreign_context((context == CREATED_CONTEXT).then_some(ordinal));
}

export! {
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxCreate_v2(context: *mut usize, _: u32, ordinal: c_int) {
        *context = CREATED_CONTEXT;
        enter(CREATED_CONTEXT, ordinal as usize)
    }
    fn cuCtxDestroy_v2(_: usize) { enter(PRIMARY_CONTEXT, CURRENT_DEVICE.get()) }
    fn cudaGetDeviceCount(count: *mut c_int) { *count = SIMULATOR.driver().device_count() as c_int }
    fn cudaGetDevice(ordinal: *mut c_int) { *ordinal = CURRENT_DEVICE.get() as c_int }
    fn cudaSetDevice(ordinal: c_int) {
        if ordinal as usize >= DEVICES {
            return Ok(101);
        }
        enter(PRIMARY_CONTEXT, ordinal as usize)
    }
    fn cudaGetDeviceProperties(properties: *mut u8, ordinal: c_int) {
        // Every other limit is 32, so that nothing divides by zero.
        std::slice::from_raw_parts_mut(properties.cast::<c_int>(), PROPERTIES_LEN / 4).fill(32);
        let total = SIMULATOR.driver().device(ordinal as usize)?.total_memory();
        properties.add(TOTAL_MEMORY_AT).cast::<usize>().write(total);
        properties.add(CAPABILITY_AT).cast::<[c_int; 2]>().write([9, 0]);
        properties.cast::<[u8; 10]>().write(*b"Simulated\0")
    }
    fn cudaMemGetInfo(free: *mut usize, total: *mut usize) {
        let info = device()?.memory_info()?;
        (*free, *total) = (info.free, info.total)
    }
    fn cudaDeviceSynchronize() {
        // Not `Device::synchronize`, which would also make the library's releases.
        SIMULATOR.finish_all();
        SIMULATOR.synchronize_as_foreign(&device()?)?
    }
    fn cudaDriverGetVersion(version: *mut c_int) { *version = 13000 }
    fn cudaDeviceGetStreamPriorityRange(least: *mut c_int, most: *mut c_int) { (*least, *most) = (0, -1) }
    fn cudaDeviceCanAccessPeer(can: *mut c_int, _: c_int, _: c_int) { *can = 1 }
    fn cuDevicePrimaryCtxGetState(_: c_int, flags: *mut u32, is_active: *mut c_int) {
        (*flags, *is_active) = (0, 1)
    }
    fn cudaDeviceEnablePeerAccess(_: c_int, _: u32) {}
    fn cudaThreadExchangeStreamCaptureMode(_: *mut c_int) {}
    fn cudaGetLastError() {}
    fn cudaPeekAtLastError() {}
    // A launch is skipped unless this gives zero.
    fn __cudaPushCallConfiguration() { return Ok(1) }
    fn cudaLaunchKernelExC(_: *const c_void) {}
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(_: c_int) -> *const c_char {
    c"an error of the simulated runtime".as_ptr()
}
