//! Tests through the public interface.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns all that it touches")]

#[cfg(feature = "hwloc")]
mod hwloc;
mod machine;
mod placement;
mod topology;

const MIB: usize = 1 << 20;
