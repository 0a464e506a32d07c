// Layers, lowest first. A module imports only from the lines above its own.
// 1. layout
// 2. reader, writer

//! What each process under `vramp run` notes, for the summary, the leak check and the report.
//!
//! A process has a folder of its own. Its counts are in a file that it keeps mapped, so they are complete
//! however it ends: by `_exit`, by a signal, or with frees in the last of its exit handlers.

mod layout;
mod reader;
mod writer;

pub use layout::{Call, Frame, Kind, SiteId};
pub use reader::{Calls, Log, Site};
pub use writer::{Held, Writer};

/// Names the folder in which each process makes its own. Where it is unset, nothing is noted.
pub const FOLDER_VARIABLE: &str = "VRAMP_RUN_FOLDER";
/// Where it is set, each resource is counted under its call site.
pub const SITES_VARIABLE: &str = "VRAMP_RUN_SITES";
/// Where it is set, each device's cache writes a trace to the process's folder, named `DEVICE.csv`. The tag
/// of a block there is its [`SiteId`].
pub const TRACES_VARIABLE: &str = "VRAMP_RUN_TRACES";
