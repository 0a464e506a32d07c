//! A stream-aware caching allocator for CUDA device memory.
//!
//! A [`DeviceCache`] holds one device's memory. An [`Instance`] allocates from it on one stream,
//! and a [`Buffer`] returns to it when dropped, on any thread and without waiting for the GPU.
//! Freed memory is reused at once on its own stream, and on others only when that is safe.
//!
//! ```
//! use device_cache::DeviceCache;
//!
//! # let driver = gpu_sys::sim::Simulator::new().driver();
//! # #[cfg(any())]
//! let driver = device_cache::gpu_sys::Driver::cuda()?;
//! let cache = DeviceCache::new(&driver.device(0)?)?;
//! let instance = cache.new_instance()?;
//!
//! let mut buffer = instance.alloc(4096)?;
//! buffer.fill(7)?;
//! let mut bytes = [0; 4];
//! buffer.download(0, &mut bytes)?;
//! assert_eq!(bytes, [7; 4]);
//!
//! let ptr = buffer.ptr();
//! drop(buffer);
//! assert_eq!(instance.alloc(4096)?.ptr(), ptr);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The features `cuda` (default) and `sim` turn on those of [`gpu_sys`]. The first also adds the
//! module `cudarc`, with typed buffers for programs that use that crate.

mod backing;
mod buffer;
mod cache;
mod config;
#[cfg(feature = "cuda")]
pub mod cudarc;
mod error;
mod external;
mod family;
pub mod graphs;
mod holding;
mod instance;
mod lock;
mod observer;
mod once_box;
mod output;
mod pool;
mod raw;
mod recent;
mod record;
mod request;
mod scoped;
mod scratch;
mod shard;
pub mod snapshot;
mod stats;
mod strategy;
mod timeline;
mod tracking;
mod transfer;
mod watcher;

pub use buffer::Buffer;
pub use cache::DeviceCache;
pub use config::{Config, ConfigError, Reuse, Strategy};
pub use error::{CaptureError, Error, ErrorKind, OutOfMemory, Result};
pub use external::Fence;
pub use gpu_sys;
pub use holding::POISON;
pub use instance::Instance;
/// For the crate `vramp-c` alone. It may change with any version.
#[doc(hidden)]
pub use lock::BiasedLock;
pub use output::FileError;
pub use raw::{CurrentGuard, RawBlock};
/// For the crate `vramp-c` alone. It may change with any version.
#[doc(hidden)]
pub use record::padding::with_padding;
pub use request::ALIGNMENT;
pub use scratch::Scratch;
pub use stats::Stats;
pub use tracking::{Site, TagGuard, tag};
pub use watcher::{Reservation, Watcher};
