//! Where an allocator's memory was at one moment. There is no GPU code here.
//!
//! A [`Snapshot`] is plain data. It is saved as versioned JSON or for PyTorch's memory viewer, and
//! prints as a summary. Sizes are in bytes, and streams are indices into [`Snapshot::streams`].
//!
//! ```
//! use vramp_snapshot::{Snapshot, State};
//!
//! let snapshot = Snapshot::open("tests/version-1.json")?;
//! println!("{snapshot}");
//! let runs = snapshot.pools[0].runs();
//! assert!(matches!(runs[0].parts[0].state, State::Live(_)));
//! # Ok::<(), vramp_snapshot::Error>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod error;
mod file;
mod model;
mod pickle;
mod pytorch;
mod runs;
mod text;

pub use error::Error;
pub use file::{FORMAT_NAME, Format, MAX_FILE_BYTES, VERSION};
pub use model::{
    Backing, BackingKind, Block, Device, Free, Pending, Pool, PoolKind, Refusal, Site, Snapshot,
    Stream,
};
pub use runs::{Part, Run, State};
