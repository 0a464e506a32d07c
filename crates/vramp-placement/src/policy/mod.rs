//! What to do when no free range of a stream fits a request.
//!
//! The policy calls no driver. It sees a pool through two traits: [`Backing`] makes pages and aliases,
//! and [`StreamMemory`] is one stream's heaps, with a way to other streams' idle memory.

mod backing;
mod graph;
mod large;
mod place;
mod shortfall;
mod small;
mod spill;
mod stitch;
mod stream;

pub use backing::{Attempt, Backing, Growth, Recurrence, may_add_alias};
pub use graph::{Cutting, GraphSpace};
pub use large::{Placed, place_large};
pub use place::Place;
pub use small::place_small;
pub use spill::{Spilled, place_spilled};
pub use stream::{Need, StreamMemory};
