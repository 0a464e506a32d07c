//! What to do when no free range of a stream fits a request.
//!
//! The policy calls no driver. It sees a pool through two traits: [`Backing`] makes pages and aliases,
//! and [`StreamMemory`] is one stream's heaps, with a way to other streams' idle memory.

mod backing;
mod graph;
mod large;
mod shortfall;
mod small;
mod stitch;
mod stream;

pub use backing::{Attempt, Backing, Growth, Recurrence};
pub use graph::{Cutting, GraphSpace, Place};
pub use large::{Placed, place_large};
pub use small::place_small;
pub use stream::{Need, StreamMemory};
