//! The sources of pinned memory, behind one interface.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, PinnedHostSlice};
use gpu_sys::{Device, HostCaching, PinnedMemory};
use libloading::Library;
use numa_host::{PinnedBuffer, PinnedCache};

pub trait Subject {
    type Block;
    /// Whether a freed block is kept for reuse.
    const IS_CACHED: bool;

    fn alloc(&self, bytes: usize) -> Result<Self::Block>;
    fn ptr(block: &mut Self::Block) -> *mut u8;
    fn free(&self, block: Self::Block) {
        drop(block);
    }
    /// Returns all cached memory.
    fn trim(&self) -> Result<()> {
        Ok(())
    }
}

impl Subject for PinnedCache {
    type Block = PinnedBuffer<u8>;
    const IS_CACHED: bool = true;

    #[inline(always)]
    fn alloc(&self, bytes: usize) -> Result<Self::Block> {
        Ok(self.alloc(bytes)?)
    }

    fn ptr(block: &mut Self::Block) -> *mut u8 {
        block.as_ptr()
    }

    fn trim(&self) -> Result<()> {
        Ok(self.trim().map(drop)?)
    }
}

/// The same cache, by bare pointer.
pub struct Raw(pub PinnedCache);

impl Subject for Raw {
    type Block = *mut u8;
    const IS_CACHED: bool = true;

    fn alloc(&self, bytes: usize) -> Result<*mut u8> {
        Ok(self.0.raw_alloc(bytes)?)
    }

    fn ptr(block: &mut *mut u8) -> *mut u8 {
        *block
    }

    fn free(&self, block: *mut u8) {
        self.0.raw_delete(block).expect("each block is freed once");
    }

    fn trim(&self) -> Result<()> {
        Subject::trim(&self.0)
    }
}

/// `cuMemHostAlloc`.
impl Subject for Device {
    type Block = PinnedMemory;
    const IS_CACHED: bool = false;

    fn alloc(&self, bytes: usize) -> Result<PinnedMemory> {
        Ok(self.alloc_pinned(bytes, HostCaching::Cached)?)
    }

    fn ptr(block: &mut PinnedMemory) -> *mut u8 {
        block.as_ptr()
    }

    fn free(&self, mut block: PinnedMemory) {
        block.free().expect("the driver frees its own memory");
    }
}

/// cudarc's `alloc_pinned`, which is write-combined.
impl Subject for Arc<CudaContext> {
    type Block = PinnedHostSlice<u8>;
    const IS_CACHED: bool = false;

    fn alloc(&self, bytes: usize) -> Result<Self::Block> {
        // SAFETY: the host never reads it.
        Ok(unsafe { self.alloc_pinned(bytes) }?)
    }

    fn ptr(block: &mut Self::Block) -> *mut u8 {
        block.as_mut_ptr().expect("no copy is tracked")
    }
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// PyTorch, through `peers/torch_pinned.cpp`.
pub struct Torch {
    reset: unsafe extern "C" fn() -> bool,
    alloc: unsafe extern "C" fn(usize, &mut *mut c_void, &mut Deleter) -> *mut u8,
}

impl Torch {
    /// The library is never unloaded.
    pub fn load(shim: &Path) -> Result<Self> {
        // SAFETY: the library was just built from a source with these signatures.
        let torch = unsafe {
            let library = Box::leak(Box::new(Library::new(shim)?));
            Self { reset: *library.get("pinned_reset")?, alloc: *library.get("pinned_alloc")? }
        };
        torch.trim().map(|()| torch)
    }
}

impl Subject for Torch {
    type Block = (*mut u8, *mut c_void, Deleter);
    const IS_CACHED: bool = true;

    #[inline(always)]
    fn alloc(&self, bytes: usize) -> Result<Self::Block> {
        let (mut context, mut deleter) = (null_mut(), None);
        // SAFETY: loading has reset the allocator, which starts it.
        let ptr = unsafe { (self.alloc)(bytes, &mut context, &mut deleter) };
        ensure!(!ptr.is_null(), "PyTorch could not pin {bytes} bytes");
        Ok((ptr, context, deleter))
    }

    fn ptr(block: &mut Self::Block) -> *mut u8 {
        block.0
    }

    fn free(&self, (_, context, deleter): Self::Block) {
        if let Some(delete) = deleter {
            // SAFETY: each block is freed once, and after its copies.
            unsafe { delete(context) };
        }
    }

    fn trim(&self) -> Result<()> {
        // SAFETY: it may be called at any time.
        ensure!(unsafe { (self.reset)() }, "PyTorch could not empty its cache");
        Ok(())
    }
}
