// Layers, lowest first. A module imports only from the lines above its own.
// 1. caller, counters, handles, internals, nccl, segment_table, status
// 2. accounts, events, regions, sharing, streams
// 3. blocks, pinned
// 4. device
// 5. layouts, process, segments
// 6. sleep
// 7. abi

#![doc = include_str!("../README.md")]
//!
//! `include/vramp.h` is generated from the module `abi`. This crate turns pointers and stream handles
//! into buffers and instances, and counts them as a framework expects. It has no policy: that is in
//! `device_cache` and `graph_pool::framework`.

mod abi;
mod accounts;
mod blocks;
mod caller;
mod counters;
mod device;
mod events;
mod handles;
mod internals;
mod layouts;
mod nccl;
mod pinned;
mod process;
mod regions;
mod segment_table;
mod segments;
mod sharing;
mod sleep;
mod status;
mod streams;

pub use abi::*;
pub use caller::LineFinder;
pub use counters::{Counter, Durations, HostStats, Stats, Unreleasable, Usage};
pub use events::{Action, Event, Observer, Reclaimer};
pub use handles::{CUstream, CUstream_st, PoolId};
pub use layouts::Layout;
pub use process::use_driver;
pub use segments::{BlockState, Segment, SegmentBlock};
pub use sleep::RegionStats;
pub use status::Status;
