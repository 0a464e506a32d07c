//! The [`Interconnect`] of real GPUs.

use std::ffi::c_int;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUresult, CUstream};
use device_cache::Buffer;
use gpu_sys::Device;
use libloading::Library;

use super::interconnect::Interconnect;
use crate::doctor::error::{Error, Result};

/// The library that `gpu-sys` has started. cudarc's loader might find a toolkit's stub instead.
pub struct Cuda(Library);

/// Calls a driver function by its name. Each argument comes with its type in `cuda.h`.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),* $(,)?)) => {{
        let name = stringify!($name);
        let function = $cuda.0.get::<unsafe extern "C" fn($($type),*) -> CUresult>(name)?;
        match function($($argument),*) {
            CUresult::CUDA_SUCCESS => Ok(()),
            status => Err(Error::Cuda(name, status)),
        }
    }};
}

impl Cuda {
    pub fn load() -> Result<Self> {
        // SAFETY: loading the driver runs only its own initialisers.
        Ok(Self(unsafe { Library::new("libcuda.so.1") }?))
    }

    fn handle(&self, device: &Device) -> Result<CUdevice> {
        let (mut handle, ordinal) = (0, device.ordinal() as c_int);
        // SAFETY: `handle` outlives the call.
        unsafe { call!(self, cuDeviceGet(&mut handle => *mut CUdevice, ordinal => c_int)) }?;
        Ok(handle)
    }

    /// The primary context. Like `gpu-sys`, this never releases it.
    fn context(&self, buffer: &Buffer) -> Result<CUcontext> {
        let (mut context, device) = (null_mut(), self.handle(buffer.stream().device())?);
        // SAFETY: `context` outlives the call.
        unsafe {
            call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut CUcontext, device => CUdevice))
        }?;
        Ok(context)
    }
}

impl Interconnect for Cuda {
    fn can_access_peer(&self, accessor: &Device, owner: &Device) -> Result<bool> {
        Ok(accessor.can_access_peer(owner)?)
    }

    fn copy_peer(&self, dst: &mut Buffer, src: &Buffer) -> Result {
        assert_eq!(dst.len(), src.len());
        let (dst_context, src_context) = (self.context(dst)?, self.context(src)?);
        src.stream().synchronize()?;
        // SAFETY: both buffers are borrowed until the copy has finished. It follows the work on the
        // source, which has ended, and on the destination, whose stream it is on. `gpu-sys` works
        // under any current context.
        unsafe {
            call!(self, cuCtxSetCurrent(dst_context => CUcontext))?;
            call!(self, cuMemcpyPeerAsync(
                dst.ptr() => CUdeviceptr,
                dst_context => CUcontext,
                src.ptr() => CUdeviceptr,
                src_context => CUcontext,
                src.len() => usize,
                dst.stream().as_raw().as_ptr().cast() => CUstream,
            ))?;
        }
        Ok(dst.stream().synchronize()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn no_gpu_is_its_own_peer() {
        let device = gpu_sys::Driver::cuda().unwrap().device(0).unwrap();
        assert!(!Cuda::load().unwrap().can_access_peer(&device, &device).unwrap());
    }
}
