//! The C library, loaded as a framework loads it.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpu_sys::{RawStream, Stream};
use libloading::Library;

use crate::subjects::Subject;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolId(pub u64, pub u64);

pub type Filter = extern "C" fn(*mut c_void, RawStream) -> bool;

pub struct CLibrary {
    library: &'static Library,
    /// All registered, on device 0.
    pub streams: Vec<RawStream>,
    malloc: unsafe extern "C" fn(usize, c_int, RawStream) -> u64,
    free: unsafe extern "C" fn(u64, usize, c_int, RawStream),
}

impl CLibrary {
    /// The library and the streams are never released. A simulated runtime has a device of its own,
    /// and so makes as many streams itself.
    pub fn load(path: &Path, streams: &[Stream], is_simulated: bool) -> Result<Self> {
        std::mem::forget(streams.to_vec());
        // SAFETY: the user names a build of vramp-c, whose header has these signatures.
        unsafe {
            let loaded =
                Library::new(path).with_context(|| format!("cannot load {}", path.display()))?;
            let library = &*Box::leak(Box::new(loaded));
            let (malloc, free) = (*library.get("vramp_malloc")?, *library.get("vramp_free")?);
            let mut this = Self {
                library,
                streams: streams.iter().map(Stream::as_raw).collect(),
                malloc,
                free,
            };
            let register: unsafe extern "C" fn(c_int, RawStream) -> c_int =
                this.function("vramp_register_stream")?;
            for index in 0..streams.len() {
                if is_simulated {
                    let create: unsafe extern "C" fn(*mut RawStream) -> c_int =
                        this.function("cudaStreamCreate")?;
                    check(create(&raw mut this.streams[index]))?;
                }
                check(register(0, this.streams[index]))?;
            }
            Ok(this)
        }
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: passed on to the caller.
        Ok(*unsafe { self.library.get(name) }?)
    }
}

pub fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "a call of the C library gives the status {status}");
    Ok(())
}

impl Subject for CLibrary {
    type Block = NonZeroU64;

    fn ptr(block: &NonZeroU64) -> u64 {
        block.get()
    }

    fn reset(&mut self, _pool_bytes: usize) -> Result<()> {
        // SAFETY: that is its signature.
        check(unsafe { self.function::<unsafe extern "C" fn(c_int) -> c_int>("vramp_trim")?(0) })
    }

    fn alloc(&self, bytes: usize, stream: usize) -> Option<NonZeroU64> {
        // SAFETY: the stream is live.
        NonZeroU64::new(unsafe { (self.malloc)(bytes, 0, self.streams[stream]) })
    }

    fn free(&self, block: NonZeroU64, bytes: usize, stream: usize) {
        // SAFETY: the benchmark frees each block once, and queues no work on it.
        unsafe { (self.free)(block.get(), bytes, 0, self.streams[stream]) }
    }
}
