//! The kinds of file.

use std::fmt;

/// The kinds of file that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A trace of ours, of any version.
    Trace,
    /// A log of RMM's `logging_resource_adaptor`.
    Rmm,
    /// A memory snapshot of PyTorch, as a pickle or as JSON.
    Torch,
    /// A snapshot of ours, as JSON.
    Snapshot,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Trace => "trace",
            Self::Rmm => "RMM log",
            Self::Torch => "PyTorch snapshot",
            Self::Snapshot => "vramp snapshot",
        })
    }
}
