//! Other names of calls: those that CUDA 12's headers choose, and variants with flags.

use std::ffi::{c_int, c_void};

use crate::devices::cudaGetDeviceProperties;
use crate::export;
use crate::graphs::cudaStreamGetCaptureInfo;
use crate::streams::cudaStreamCreateWithPriority;

export! {
    fn cudaGetDeviceProperties_v2(properties: *mut u8, ordinal: c_int) {
        return Ok(cudaGetDeviceProperties(properties, ordinal))
    }
    fn cudaStreamGetCaptureInfo_v2(handle: *mut c_void, status: *mut c_int, id: *mut u64) {
        return Ok(cudaStreamGetCaptureInfo(handle, status, id))
    }
    fn cudaStreamGetCaptureInfo_v3(handle: *mut c_void, status: *mut c_int, id: *mut u64) {
        return Ok(cudaStreamGetCaptureInfo(handle, status, id))
    }
    fn cudaStreamCreateWithFlags(handle: *mut *mut c_void, flags: u32) {
        return Ok(cudaStreamCreateWithPriority(handle, flags, 0))
    }
}
