//! Tests of graph pools. Those that need a GPU are ignored, and need it to themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

#[macro_use]
#[path = "../../../device-cache/tests/device_cache/both_backends.rs"]
mod both_backends;
#[allow(dead_code, reason = "the cache's tests use the rest")]
#[path = "../../../device-cache/tests/device_cache/rig.rs"]
mod rig;
#[path = "../../../device-cache/tests/device_cache/trace.rs"]
mod trace;

mod announced;
mod bystanders;
#[cfg(feature = "cuda")]
mod cudarc;
mod faults;
mod fork;
mod helpers;
mod keeping;
mod launches;
mod layouts;
mod lifetime;
mod memory;
mod misuse;
mod model;
mod panics;
mod pinned;
mod recording;
mod routing;
mod threads;
mod typed;
