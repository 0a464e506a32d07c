// Layers, lowest first. A module imports only from the lines above its own.
// 1. clocks, internals, routes
// 2. sequencer
// 3. memory
// 4. pool, session
// 5. graph, layout, route
// 6. announcement, capture, framework

//! Allocate freely inside CUDA graph capture, with graphs that keep alive what they use.
//!
//! While a [`Capture`] is open, ordinary allocations on its streams come from its [`GraphPool`] and
//! keep their addresses for the [`Graph`]'s life. No warm-up or sizing pass is needed.
//!
//! ```
//! use graph_pool::{GraphPool, device_cache::DeviceCache};
//!
//! # let driver = gpu_sys::sim::Simulator::new().driver();
//! # #[cfg(any())]
//! let driver = graph_pool::gpu_sys::Driver::cuda()?;
//! let cache = DeviceCache::new(&driver.device(0)?)?;
//! let instance = cache.new_instance()?;
//! let mut input = instance.alloc(4)?;
//!
//! let capture = GraphPool::new(&cache)?.capture(&instance)?;
//! let mut scratch = instance.alloc(4)?;
//! scratch.copy_from(&input)?;
//! let mut output = instance.alloc(4)?;
//! output.copy_from(&scratch)?;
//! drop(scratch); // The rest of the capture can reuse it.
//! let mut graph = capture.finish()?;
//!
//! input.fill(7)?;
//! graph.launch(&instance)?;
//! let mut bytes = [0; 4];
//! output.download(0, &mut bytes)?;
//! assert_eq!(bytes, [7; 4]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For a capture that other code begins and ends, see [`GraphPool::announce`]. The features `cuda`
//! (default) and `sim` turn on those of [`device_cache`].
#![cfg_attr(docsrs, feature(doc_cfg))]

mod announcement;
mod capture;
mod clocks;
/// For the crate `vramp-c` alone. It may change with any version.
#[doc(hidden)]
pub mod framework;
mod graph;
mod internals;
mod layout;
mod memory;
mod pool;
mod route;
mod routes;
mod sequencer;
mod session;

pub use announcement::Announcement;
pub use capture::Capture;
pub use device_cache::graphs::{PoolId, PoolStats, persistent};
pub use device_cache::{self, CaptureError, Error, ErrorKind, Result};
pub use gpu_sys::{self, CaptureMode};
pub use graph::Graph;
pub use layout::{Layout, Restored};
pub use pool::{Aliased, GraphPool};
