//! Tests through the public interface. Those that need a GPU are ignored.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns all that it touches")]

#[macro_use]
#[path = "../../../device-cache/tests/device_cache/both_backends.rs"]
mod both_backends;
mod rig;

mod cache;
mod completion;
mod copies;
#[cfg(feature = "cuda")]
mod cudarc;
mod device_buffers;
mod faults;
mod graphs;
#[cfg(feature = "hwloc")]
mod hwloc;
mod limits;
mod machine;
mod near;
mod placement;
mod registered;
mod staging;
mod stress;
mod topology;
mod unnamed;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
