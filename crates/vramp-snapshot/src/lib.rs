// Layers, lowest first. A module imports only from the lines above its own.
// 1. constants, model, pickle, shortage
// 2. error, runs
// 3. check, pytorch, text
// 4. file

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
mod constants;
mod error;
mod file;
mod model;
mod pickle;
mod pytorch;
mod runs;
#[doc(hidden)]
pub mod shortage;
mod text;

pub use constants::{FORMAT_NAME, MAX_FILE_BYTES, VERSION};
pub use error::Error;
pub use file::Format;
pub use model::{
    Backing, BackingKind, Block, Device, Free, Pending, Pool, PoolKind, Refusal, Site, Snapshot,
    Stream,
};
pub use runs::{HostRanges, Part, Run, State};
