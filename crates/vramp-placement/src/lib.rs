//! Constant-time placement of blocks in address ranges.
//!
//! A [`Heap`] is a two-level segregated fit allocator that does arithmetic on addresses and never
//! touches the memory behind them. Its ranges can be handed from one heap to another, and every
//! free range carries a *stamp*: the latest value passed to [`Heap::free`] for any part of it.
//! Blocks are cut from the front, so a range also remembers how much of its end was never stamped.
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

#![forbid(unsafe_code)]

mod bins;
mod check;
mod heap;
mod nodes;
mod shortcuts;
mod spans;

pub use check::Corruption;
pub use heap::{Block, FreeRange, Heap, Search};
pub use nodes::BlockId;
pub use spans::Extent;
