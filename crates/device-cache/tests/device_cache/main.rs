//! Tests of the cache. Those that need a GPU are ignored, and need it to themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

#[macro_use]
mod both_backends;
mod rig;

mod buffers;
mod config;
#[cfg(feature = "cuda")]
mod cudarc;
mod faults;
mod frameworks;
mod growable;
mod hidden_captures;
mod instances;
mod limits;
mod many_streams;
mod messages;
mod metrics;
mod model;
mod policy;
mod pools;
mod pressure;
mod raw;
mod recording;
mod reuse;
mod shapes;
mod snapshot;
mod sources;
mod spill;
mod stitching;
mod strategies;
mod streams;
mod stress;
mod teardown;
mod trace;
#[cfg(feature = "cuda")]
mod typed;
mod waiting;
