//! Host memory on the right NUMA node.
//!
//! ```
//! use numa_host::{Host, Placement, Strictness};
//!
//! let memory = Host::new()?.alloc(1 << 20, Placement::Interleaved, Strictness::Preferred)?;
//! println!("{}: {}", memory.binding(), memory.location());
//! # Ok::<(), numa_host::Error>(())
//! ```

mod crew;
mod error;
mod host;
mod kernel;
mod location;
mod memory;
mod placement;
mod plan;
mod topology;

pub use error::{Error, ErrorKind, Result};
pub use gpu_sys;
pub use host::Host;
pub use kernel::{Kernel, Linux, Policy};
pub use location::Location;
pub use memory::NumaMemory;
pub use placement::{Binding, Obstacle, Placement, Strictness};
pub use topology::{IdSet, Node, PciAddress, Topology};

/// Ignores poisoning, because drops take these locks and must not panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
