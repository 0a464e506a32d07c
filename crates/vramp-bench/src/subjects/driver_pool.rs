//! `cuMemAllocAsync`, with a pool that keeps all that it has got.

use anyhow::Result;
use cudarc::driver::sys;
use gpu_sys::Stream;

use super::Subject;

pub struct DriverPool(pub Vec<Stream>);

impl DriverPool {
    fn stream(&self, index: usize) -> sys::CUstream {
        self.0[index].as_raw().as_ptr().cast()
    }
}

impl Subject for DriverPool {
    type Block = sys::CUdeviceptr;

    fn ptr(block: &u64) -> u64 {
        *block
    }

    fn reset(&mut self, _pool_bytes: usize) -> Result<()> {
        let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pointers outlive the calls, and the attribute is a `u64`.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result()?;
            Ok(sys::cuMemPoolTrimTo(pool, 0).result()?)
        }
    }

    fn alloc(&self, bytes: usize, stream: usize) -> Option<Self::Block> {
        let mut ptr = 0;
        // SAFETY: `self` keeps the stream alive.
        unsafe { sys::cuMemAllocAsync(&mut ptr, bytes, self.stream(stream)) }.result().ok()?;
        Some(ptr)
    }

    fn free(&self, block: Self::Block, _bytes: usize, stream: usize) {
        // SAFETY: the benchmark frees each block once, on the only stream with work on it.
        unsafe { sys::cuMemFreeAsync(block, self.stream(stream)) };
    }
}
