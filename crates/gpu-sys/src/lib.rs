// Layers, lowest first. A module imports only from the lines above its own.
// 1. cause, refused, stand_in
// 2. error, host_memory, kept_descriptor, lock
// 3. pointer_table, process
// 4. backend, process_mutex
// 5. device
// 6. copy_ends, driver, driver_pool, frontier, gate, leak_check, legacy, mapped, mark, pinned, plain, supplied, transfer
// 7. cuda, graph
// 8. capture
// 9. sim, sync

//! CUDA devices, streams, events, graphs and memory, on the real driver or a simulated GPU.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` (default) | `Driver::cuda`, which loads the driver at run time. No toolkit is needed. |
//! | `sim` | The `sim` module: a GPU that reports races, bad accesses and leaks. |
//!
//! Nothing here falls back to the simulator by itself. Every resource is released by its owner's
//! drop, which never waits for the GPU: see [`Device::defer`]. Once the process is exiting, and
//! in a forked child, calls fail and drops do nothing: see [`Origin`].
//!
//! ```
//! # #[cfg(feature = "sim")]
//! # fn main() -> gpu_sys::Result<()> {
//! let simulator = gpu_sys::sim::Simulator::new();
//! let device = simulator.driver().device(0)?; // Or `gpu_sys::Driver::cuda()?.device(0)?`.
//! let stream = device.new_stream()?;
//! let mut memory = device.alloc(1024)?;
//!
//! let mut bytes = [0; 4];
//! // SAFETY: both ranges lie in `memory`, and only this stream uses it.
//! unsafe {
//!     stream.fill(memory.ptr(), 1024, 7)?;
//!     stream.download(memory.ptr(), &mut bytes)?;
//! }
//! assert_eq!(bytes, [7; 4]);
//!
//! memory.free()?;
//! assert!(simulator.hazards().is_empty());
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sim"))]
//! # fn main() {}
//! ```
#![cfg_attr(docsrs, feature(doc_cfg))]
// With no backend there is no way to make a `Driver`.
#![cfg_attr(not(any(feature = "cuda", feature = "sim")), allow(dead_code))]

mod backend;
mod capture;
mod cause;
mod copy_ends;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod driver;
mod driver_pool;
mod error;
mod frontier;
mod gate;
mod graph;
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub mod host_memory;
mod kept_descriptor;
pub mod leak_check;
mod legacy;
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub mod lock;
mod mapped;
mod mark;
mod pinned;
mod plain;
mod pointer_table;
mod process;
mod process_mutex;
mod refused;
#[cfg(feature = "sim")]
pub mod sim;
mod stand_in;
mod supplied;
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub mod sync;
mod transfer;

pub use backend::{
    CaptureMode, HostCaching, LegacyHandle, MemoryInfo, PageFeatures, PoolSharing, RawStream,
};
pub use capture::{Capture, OpenCapture};
pub use cause::Cause;
pub use copy_ends::{AnyStream, CopyDestination, CopyKind, CopySource};
pub use device::{
    Attachment, CaptureHold, CaptureId, CaptureNotice, Deferred, Device, Event, FreeGuard,
    HiddenCaptures, MappedPage, PageId, PageLender, Resources, Stream, StreamId, StreamTag,
    UntilSynchronized,
};
pub use driver::Driver;
pub use driver_pool::{DriverPool, PoolMemory};
pub use error::{Call, Error, ErrorKind, Result};
pub use frontier::{Ancestors, Frontier, FrontierProbe};
pub use gate::Gate;
pub use graph::{Graph, GraphExec};
pub use legacy::OpenedMemory;
pub use mapped::{AddressRange, Mapping, Page};
pub use mark::Mark;
pub use pinned::PinnedMemory;
pub use plain::PlainMemory;
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub use pointer_table::PointerTable;
/// For the other vramp crates alone. It may change with any version.
#[doc(hidden)]
pub use process::Disturbance;
pub use process::Origin;
pub use process_mutex::ProcessMutex;
pub use refused::Refused;
pub use stand_in::{Operands, StandInKernel};
pub use supplied::{SegmentSource, SuppliedMemory};

/// An address on a device, as CUDA's `CUdeviceptr`.
pub type DevicePtr = u64;

/// Runs code of the user's, whose panic must not skip the bookkeeping around it.
fn unless_it_panics<T>(body: impl FnOnce() -> T) -> Option<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    outcome.inspect_err(|_| tracing::warn!("a callback or a drop has panicked")).ok()
}
