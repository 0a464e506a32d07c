// Layers, lowest first. A module imports only from the lines above its own.
// 1. id_set, tracking
// 2. kernel, obstacle
// 3. error, workers
// 4. order, topology
// 5. host, placement
// 6. config, location, plan
// 7. memory
// 8. source
// 9. pool
// 10. buffer
// 11. cache
// 12. copies, cudarc, nodes, raw, staging

//! Pinned host memory for CUDA, on the right NUMA node and at its true size.
//!
//! A [`PinnedCache`] pins memory near a GPU and keeps it for reuse. A [`PinnedBuffer`] knows its
//! copies: the host's access waits for them, and a drop never does.
//!
//! ```
//! use numa_host::PinnedCache;
//!
//! # let driver = gpu_sys::sim::Simulator::new().driver();
//! # #[cfg(any())]
//! let driver = numa_host::gpu_sys::Driver::cuda()?;
//! let device = driver.device(0)?;
//! let (stream, on_device) = (device.new_stream()?, device.alloc(4096)?);
//! let cache = PinnedCache::new(&device)?;
//!
//! let mut buffer = cache.alloc::<f32>(1024)?;
//! buffer.write()?.fill_with(|index| index as f32);
//! println!("{}: {}", cache.binding(), buffer.location());
//!
//! let mut copy = cache.alloc::<f32>(1024)?;
//! // SAFETY: the device's memory is long enough, and only this stream uses it.
//! unsafe {
//!     buffer.upload(&stream, on_device.ptr())?;
//!     copy.download(&stream, on_device.ptr())?;
//! }
//! drop(buffer); // It is not reused before the upload has finished.
//! assert_eq!(copy.read()?.get(7), Some(7.0)); // This waits for the download.
//! # Ok::<(), numa_host::Error>(())
//! ```
//!
//! [`Host`] gives the [`Topology`], and placed memory that is not pinned. Neither needs a GPU.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` (default) | The CUDA driver, and the module `cudarc`, for that crate's own copies |
//! | `sim` | The simulated GPU of [`gpu_sys`] |
//! | `hwloc` | `Topology::from_hwloc`. It links libhwloc 2. |
#![cfg_attr(docsrs, feature(doc_cfg))]

mod buffer;
mod cache;
mod config;
mod copies;
#[cfg(feature = "cuda")]
pub mod cudarc;
mod error;
mod host;
mod id_set;
mod kernel;
mod location;
mod memory;
mod nodes;
mod obstacle;
mod order;
mod placement;
mod plan;
mod pool;
mod raw;
mod source;
mod staging;
mod topology;
mod tracking;
mod workers;

pub use buffer::{PinnedBuffer, ReadGuard, View, ViewMut, WriteGuard};
pub use bytemuck::{self, Pod};
pub use cache::PinnedCache;
pub use config::{Backing, Config};
pub use copies::Download;
pub use error::{Error, ErrorKind, Refused, Result};
pub use gpu_sys;
pub use host::Host;
pub use id_set::IdSet;
pub use kernel::{Kernel, Linux, Policy};
pub use location::Location;
pub use memory::NumaMemory;
pub use nodes::NodeCaches;
pub use obstacle::Obstacle;
pub use order::Completion;
pub use placement::{Binding, Placement, Strictness};
pub use topology::{Node, PciAddress, Topology};
pub use tracking::{Allocation, Observer, Stats};

/// Every allocated buffer starts at a multiple of this many bytes. One of 4,096 bytes or more
/// starts at a multiple of 4,096. That is what a read with `O_DIRECT` needs.
pub const ALIGNMENT: usize = 512;
