//! Tests of both backends. Those that need a GPU are ignored, and need it to themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

#[cfg(any(feature = "cuda", feature = "sim"))]
#[macro_use]
mod contract;
#[cfg(feature = "sim")]
mod deferred;
#[cfg(any(feature = "cuda", feature = "sim"))]
mod graphs;
#[cfg(any(feature = "cuda", feature = "sim"))]
mod pinned;
#[cfg(feature = "cuda")]
mod real_driver;
#[cfg(any(feature = "cuda", feature = "sim"))]
mod sharing;
#[cfg(feature = "sim")]
mod simulator;
