//! Regions, through the public interface.

#[macro_use]
#[path = "../../../device-cache/tests/device_cache/both_backends.rs"]
mod both_backends;
mod rig;

mod failures;
mod graphs;
mod sleeping;
mod spilled;
