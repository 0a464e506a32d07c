//! Tests with real processes and sockets. Those that need a GPU are ignored, and need it to themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the memory that it uses")]

#[macro_use]
#[path = "../../../device-cache/tests/device_cache/both_backends.rs"]
mod both_backends;
mod rig;

mod access;
mod allocation;
#[cfg(feature = "async")]
mod asynchronous;
mod bad_input;
mod connections;
mod faults;
mod in_place;
mod kills;
mod legacy;
mod peer;
mod processes;
mod sharing;
mod typed;
