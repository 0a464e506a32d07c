// Layers, lowest first. A module imports only from the lines above its own.
// 1. error, internals, packing
// 2. contents, host, tables
// 3. file
// 4. backup
// 5. waking
// 6. sleeper
// 7. internal, region

//! Gives GPU memory back to the driver, and later has it again at the same addresses.
//!
//! A [`Region`] is a pool of a [`DeviceCache`](device_cache::DeviceCache) that owns its buffers. While it
//! sleeps they are out of reach, and a graph pool whose graphs use them refuses to launch. Afterwards both work as before.
//!
//! ```
//! use gpu_sleep::{Backup, Error, Region};
//!
//! # let driver = gpu_sys::sim::Simulator::new().driver();
//! # #[cfg(any())]
//! let driver = gpu_sleep::gpu_sys::Driver::cuda()?;
//! let cache = device_cache::DeviceCache::new(&driver.device(0)?)?;
//! let mut kv = Region::new(&cache, "kv", None)?;
//! kv.set_backup(Backup::None);
//! kv.set_contents(Some(kv.cache().new_instance()?.alloc(64 << 20)?));
//!
//! kv.sleep()?;
//! assert_eq!(cache.reserved_by_all_pools(), 0);
//! assert!(matches!(kv.contents(), Err(Error::Asleep)));
//! kv.wake()?; // The buffer is where it was, and holds zeros.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The features `cuda` (default) and `sim` turn on those of [`gpu_sys`].
#![cfg_attr(docsrs, feature(doc_cfg))]

mod backup;
mod contents;
mod error;
mod file;
mod host;
mod internals;
mod packing;
mod region;
mod sleeper;
mod tables;
mod waking;

pub use backup::Backup;
pub use contents::Contents;
pub use error::{Error, Result};
pub use region::Region;
pub use {device_cache, gpu_sys, numa_host};

/// For the crate `vramp-c` alone. It may change with any version.
#[doc(hidden)]
pub mod internal {
    pub use crate::host::pinned_cache_for;
    pub use crate::sleeper::{BackedUp, Drowsy, Sleeper};
    pub use crate::waking::make_room;
}
