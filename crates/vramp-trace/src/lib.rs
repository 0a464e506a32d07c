//! Reads traces of GPU memory allocations. There is no GPU code here.
//!
//! A trace is CSV with the header `op,id,bytes,stream`, plain or gzipped. The [`Reader`] checks
//! each row against those before it, and its memory follows the live blocks, not the rows.
//!
//! ```
//! use vramp_trace::{Op, Reader};
//!
//! let text = "op,id,bytes,stream\nalloc,7,1024,0\nfree,7,1024,0\n";
//! let ops = Reader::new(text.as_bytes())?.collect::<Result<Vec<_>, _>>()?;
//! assert!(matches!(ops[..], [Op::Alloc { slot: 0, bytes: 1024, .. }, Op::Free { slot: 0, .. }]));
//! # Ok::<(), vramp_trace::Error>(())
//! ```

#![forbid(unsafe_code)]

mod error;
mod lines;
mod live;
mod reader;
mod table;

pub use error::{Cause, Error};
pub use live::MAX_STREAMS;
pub use reader::Reader;

/// One host call.
///
/// The file's ids are replaced by *slots*, and its stream numbers by indices. Both count up from
/// zero without gaps, and a slot is used again after its block is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Op {
    /// Allocate `bytes` on `stream`, whose work then writes them.
    #[non_exhaustive]
    Alloc { slot: usize, bytes: u64, stream: usize },
    /// Free a block. `bytes` and `stream` are those of its allocation.
    #[non_exhaustive]
    Free { slot: usize, bytes: u64, stream: usize },
    /// `stream` waits for the block's own stream, then reads the block.
    #[non_exhaustive]
    Use { slot: usize, stream: usize },
    /// The host waits until `stream` is idle.
    #[non_exhaustive]
    Sync { stream: usize },
}
