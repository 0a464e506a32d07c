//! Typed buffers in programs that use [cudarc](https://crates.io/crates/cudarc).
//!
//! They work in its copies, launches and cuBLAS calls. Every access names its stream, so a buffer
//! orders the streams that touch it and is not reused ahead of any of them.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use device_cache::DeviceCache;
//!
//! let context = CudaContext::new(0)?;
//! let cache = DeviceCache::from_context(&context)?;
//! let stream = context.new_stream()?;
//! // SAFETY: nothing is captured, and each copy has equal lengths.
//! let instance = unsafe { cache.adopt(&stream) }?;
//!
//! let source = instance.upload(&[1.0_f32, 2.0, 3.0])?;
//! let mut copy = instance.alloc_zeros::<f32>(4)?;
//! stream.memcpy_dtod(&source, &mut copy.slice_mut(1..)?)?;
//! assert_eq!(copy.download()?, [0.0, 1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod adopt;
mod capture;
mod elements;
mod traits;

pub use crate::typed::{KernelArg, TypedBuffer, View, ViewMut};
pub use adopt::CudaInstance;
