// Layers, lowest first. A module imports only from the lines above its own.
// 1. config, error, internals
// 2. pacing
// 3. segment, wire
// 4. client, connection, registry, server
// 5. allocation, importer, in_place, legacy, pool
// 6. asynchronous

//! Share GPU memory between processes, with no leak when a peer hangs up or is killed.
//!
//! | To | One side has | The other has |
//! |---|---|---|
//! | Hand buffers to other processes | a [`SharedPool`] | an [`Importer`] |
//! | Get memory on a peer's device | an [`AllocationService`] | an [`AllocationClient`] |
//! | Map a channel in each direction | a [`Listener`] | a [`Connection`] |
//! | Share a cache's pages where they are | a [`PageServer`] | [`MappedPages`] or a [`PageImporter`] |
//!
//! ```
//! use ipc_memory::{Config, Importer, SharedPool, Ticket, device_cache::DeviceCache};
//!
//! # let folder = tempfile::tempdir()?;
//! # let socket = folder.path().join("frames");
//! # let config = gpu_sys::sim::Config::new().progress(gpu_sys::sim::Progress::Lag(0));
//! # let driver = gpu_sys::sim::Simulator::with_config(config).driver();
//! # #[cfg(any())]
//! let driver = ipc_memory::gpu_sys::Driver::cuda()?;
//! let device = driver.device(0)?;
//! let instance = DeviceCache::new(&device)?.new_instance()?;
//!
//! // The producer:
//! let pool = SharedPool::bind(&socket, &device, Config::new())?;
//! let mut frame = pool.alloc(&instance, 1 << 20)?;
//! frame.fill(7)?;
//! let bytes = pool.share(frame)?.ticket()?.to_bytes(); // Send these by any means.
//!
//! // A consumer, in any process:
//! let mut importer = Importer::connect(&socket, &device, Config::new())?;
//! let frame = importer.open(&Ticket::from_bytes(&bytes)?, &instance)?;
//! let mut first = [0];
//! frame.download(0, &mut first)?;
//! assert_eq!(first, [7]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! No stream is ever made to wait for another process, so a dead peer cannot hang this one. The
//! features `cuda` (default) and `sim` turn on those of [`device_cache`]. With `async`, each call that waits has a
//! form that is a future.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod allocation;
#[cfg(feature = "async")]
mod asynchronous;
mod client;
mod config;
mod connection;
mod error;
mod importer;
mod in_place;
mod internals;
mod legacy;
mod pacing;
mod pool;
mod registry;
mod segment;
mod server;
mod wire;

pub use allocation::{AllocationClient, AllocationService, ServiceStats};
#[cfg(feature = "async")]
pub use asynchronous::{AsyncAllocationClient, AsyncConnection, AsyncImporter, AsyncListener};
pub use config::{Backing, Config};
pub use connection::{Connection, Listener, Region, Side, Stage};
pub use device_cache;
pub use error::{Error, ErrorKind, Refused, Result};
pub use gpu_sys;
pub use importer::{Imported, Importer};
pub use in_place::{MappedPages, PageImporter, PageServer};
pub use legacy::open_legacy;
pub use pool::{PoolStats, Shared, SharedPool};
pub use wire::Ticket;

/// The version of the wire format, which tickets share.
const VERSION: u16 = 2;
