// Layers, lowest first. A module imports only from the lines above its own.
// 1. format, limits, note, op, site
// 2. error, layout
// 3. document, input, live, still
// 4. table, torch
// 5. reader
// 6. pipe
// 7. contents

//! Reads records of GPU memory: our traces and snapshots, RMM's logs and PyTorch's snapshots.
//! There is no GPU code here.
//!
//! A file's kind is told from its content. The [`Reader`] checks each operation against those before
//! it. For a trace or a log, its memory follows the live blocks and not the rows. A pickle is only
//! read as data.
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

mod contents;
mod document;
mod error;
mod format;
mod input;
mod layout;
mod limits;
mod live;
mod note;
mod op;
mod pipe;
mod reader;
mod site;
mod still;
mod table;
mod torch;

pub use contents::{Contents, check_live_blocks};
pub use error::{Cause, Error, Limit, Place};
pub use format::Format;
pub use layout::{Region, Span, State};
pub use limits::{MANY_LIVE_BLOCKS, MAX_STREAMS};
pub use note::Note;
pub use op::Op;
pub use reader::{History, Reader};
pub use site::{Frame, Site};
pub use still::{Refusal, Still};
pub use torch::Original;
