//! A C++ allocator, through the interface in `peers/peer.h`.

use std::ffi::CStr;
use std::num::NonZeroU64;
use std::path::Path;

use anyhow::{Result, ensure};
use gpu_sys::{RawStream, Stream};
use libloading::Library;

use super::Subject;

pub struct Shim {
    library: &'static Library,
    streams: Vec<Stream>,
    reset: unsafe extern "C" fn(usize) -> bool,
    alloc: unsafe extern "C" fn(usize, RawStream) -> u64,
    free: unsafe extern "C" fn(u64, usize, RawStream),
}

impl Shim {
    /// The library and the streams are never released: the peers hold on to both until exit.
    pub fn load(path: &Path, streams: Vec<Stream>) -> Result<Self> {
        std::mem::forget(streams.clone());
        // SAFETY: the library was just built from `peers/`, whose header has these signatures.
        unsafe {
            let library = &*Box::leak(Box::new(Library::new(path)?));
            let (reset, alloc) = (*library.get("peer_reset")?, *library.get("peer_alloc")?);
            Ok(Self { library, streams, reset, alloc, free: *library.get("peer_free")? })
        }
    }

    /// Calls one of the functions that only `peers/torch.cpp` has.
    pub fn call(&self, function: &CStr) -> Result<()> {
        // SAFETY: they take and return nothing.
        unsafe { self.library.get::<unsafe extern "C" fn()>(function)?() };
        Ok(())
    }
}

impl Subject for Shim {
    type Block = NonZeroU64;

    fn ptr(block: &NonZeroU64) -> u64 {
        block.get()
    }

    fn reset(&mut self, pool_bytes: usize) -> Result<()> {
        // SAFETY: no block is live.
        ensure!(unsafe { (self.reset)(pool_bytes) }, "cannot restart with {pool_bytes} bytes");
        Ok(())
    }

    fn trim(&self) -> Result<()> {
        self.call(c"peer_trim")
    }

    fn alloc(&self, bytes: usize, stream: usize) -> Option<Self::Block> {
        // SAFETY: the benchmark resets a subject before it allocates, and the stream is live.
        NonZeroU64::new(unsafe { (self.alloc)(bytes, self.streams[stream].as_raw()) })
    }

    fn free(&self, block: Self::Block, bytes: usize, stream: usize) {
        // SAFETY: the benchmark frees each block once, on the only stream with work on it.
        unsafe { (self.free)(block.get(), bytes, self.streams[stream].as_raw()) }
    }
}
