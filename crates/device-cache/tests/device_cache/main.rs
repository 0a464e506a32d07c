//! Tests of the cache. Those that need a GPU are ignored, and need it to themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

#[macro_use]
mod rig;

mod buffers;
mod faults;
mod limits;
mod model;
mod reuse;
mod stitching;
mod streams;
mod teardown;
