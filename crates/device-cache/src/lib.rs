// Layers, lowest first. A module imports only from the lines above its own.
// 1. error, forecast, once_box, scoped, stats, weak_list
// 2. output, spill_scope, tracking, verdict, watcher
// 3. config, request
// 4. placement
// 5. record
// 6. events
// 7. shard
// 8. pool
// 9. captures
// 10. lease
// 11. buffer
// 12. instance
// 13. cache, external, growable, typed, uses, waiting
// 14. internals, metrics, raw, scratch, sleep, snapshot, spill, transfer
// 15. copy_ends, cudarc, graphs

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
//! module `cudarc`, with which [typed buffers](TypedBuffer) work in that crate's calls. `f16` lets those hold
//! half types, `async` adds an allocation that waits for memory, and with `serde` the [`Metrics`] and statistics implement `Serialize`.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod buffer;
mod cache;
mod captures;
mod config;
mod copy_ends;
#[cfg(feature = "cuda")]
pub mod cudarc;
mod error;
mod events;
mod external;
mod forecast;
pub mod graphs;
mod growable;
mod instance;
mod internals;
mod lease;
#[cfg(all(test, vramp_loom))]
mod loom_model;
mod metrics;
mod once_box;
mod output;
mod placement;
mod pool;
mod raw;
mod record;
mod request;
mod scoped;
mod scratch;
mod shard;
mod sleep;
pub mod snapshot;
mod spill;
mod spill_scope;
mod stats;
mod tracking;
mod transfer;
mod typed;
mod uses;
mod verdict;
#[cfg(feature = "async")]
mod waiting;
mod watcher;
mod weak_list;

pub use buffer::{Buffer, Fence, POISON};
pub use bytemuck::{self, Pod};
pub use cache::DeviceCache;
pub use config::{Config, Reuse, Strategy};
pub use error::{
    CaptureError, ConfigError, Error, ErrorKind, FileError, NotSpilled, OutOfMemory, Refused,
    Result,
};
pub use gpu_sys;
pub use instance::Instance;
pub use metrics::{Metrics, PoolMetrics};
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub use output::fill_in as fill_in_file_name;
pub use raw::{CurrentGuard, RawBlock};
pub use request::ALIGNMENT;
pub use scratch::{Scratch, TypedScratch};
pub use spill::Unspill;
pub use spill_scope::{SpillGuard, cold, cold_beside, no_spill};
pub use stats::Stats;
pub use tracking::{Site, TagGuard, tag};
pub use typed::{KernelArg, TypedBuffer, View, ViewMut};
pub use watcher::{FirstSpill, NoSpillWarning, Reservation, Watcher};
