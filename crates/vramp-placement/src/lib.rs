// Layers, lowest first. A module imports only from the lines above its own.
// 1. heap
// 2. request
// 3. alias_budget, holes, recent, sizing, trim_loop
// 4. aliases, heaps, mixed_sizes, pick
// 5. page_map
// 6. idle
// 7. policy
// 8. model

//! Where blocks go, and how a pool grows. This is all arithmetic on addresses: it has no device.
//!
//! A [`Heap`] is a two-level segregated fit allocator. Its ranges can be handed from one heap to
//! another, and every free range carries a *stamp*: the latest value passed to [`Heap::free`] for any
//! part of it. Blocks are cut from the front, so a range also remembers how much of its end was
//! never stamped.
//!
//! ```
//! use vramp_placement::{Extent, Heap};
//!
//! let mut heap = Heap::new();
//! heap.attach(Extent { start: 4096, len: 1024, stamp: 0, region: 0 });
//! let block = heap.alloc(256).expect("the heap has room");
//! assert_eq!(block.start, 4096);
//!
//! heap.free(block.id, 7);
//! let merged = heap.free_ranges(0).next().expect("one free range");
//! assert_eq!((merged.len, merged.stamp), (1024, 7));
//! ```
//!
//! The module [`policy`] decides what to do when no free range fits. The cache runs it on real pages,
//! and a [`Model`] runs the same code on none, to try a change of policy on a trace.

#![forbid(unsafe_code)]

mod alias_budget;
mod aliases;
mod heap;
mod heaps;
mod holes;
mod idle;
mod mixed_sizes;
mod model;
mod page_map;
mod pick;
pub mod policy;
mod recent;
mod request;
mod sizing;
mod trim_loop;

pub use aliases::{Alias, Aliases, Run};
pub use heap::{Block, BlockId, Corruption, Extent, FreeRange, Heap, Search};
pub use heaps::Heaps;
pub use idle::{Holes, IdleRanges};
pub use model::{Model, ModelBlock};
pub use page_map::{Location, Page, PageMap, PageState, Purpose};
pub use pick::Pick;
pub use request::{ALIGNMENT, ByClass, Class, MAX_LEN, MIB, ReclaimLevel, Request, size_for};
pub use sizing::{GRANULE, MAX_PAGE, UNSPLIT_SLACK};
