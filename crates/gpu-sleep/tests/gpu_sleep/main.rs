//! Regions, through the public interface.

#[macro_use]
mod rig;

mod failures;
mod graphs;
mod sleeping;
mod spilled;
