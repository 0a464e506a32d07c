//! What can go wrong.

use std::io;
use std::path::PathBuf;

use bytesize::ByteSize;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. No byte of a region is lost by one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The region sleeps, so its contents are out of reach.
    #[error("the region is asleep: wake it first")]
    Asleep,
    /// The device or the limit has too little room to wake. The region stays asleep.
    #[error(
        "out of memory on device {device}: waking needs {}, of which {} is missing",
        ByteSize(*needed), ByteSize(*missing)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's ordinal.
        device: usize,
        /// The bytes that sleep.
        needed: u64,
        /// How many more must be free.
        missing: u64,
    },
    /// The host has too little memory for the backup. The region stays awake.
    #[error(
        "the backup needs {} of host memory, and only {} is available: free some, or back up to a file",
        ByteSize(*needed), ByteSize(*available)
    )]
    #[non_exhaustive]
    HostFull {
        /// The bytes that had yet to be found.
        needed: u64,
        /// What the host and the process's control groups had.
        available: u64,
    },
    /// The backup's file cannot be made, written or read, as when the disk is full.
    #[error("cannot keep a backup of {} in {}: {source}", ByteSize(*bytes), folder.display())]
    #[non_exhaustive]
    File {
        /// Where it is kept.
        folder: PathBuf,
        /// Its length.
        bytes: u64,
        /// The system's error.
        source: io::Error,
    },
    /// Some of the region's buffers are not among its contents, so other code could still use them.
    #[error("{} of the region's buffers are not among its contents", ByteSize(*bytes as u64))]
    #[non_exhaustive]
    StrayBuffers {
        /// The sum of their lengths.
        bytes: usize,
    },
    /// Other code could launch a graph on the region while it sleeps.
    #[error(
        "the region is used by a graph that other code launches: drop it, or use `sleep_unchecked`"
    )]
    UnseenGraph,
    /// Another process would keep the old pages, so the driver would not get them back.
    #[error(
        "the region cannot sleep while another process has some of it open, or does not answer"
    )]
    Shared,
    /// A graph is being captured on the device.
    #[error("nothing can go to sleep while a graph is being captured")]
    Capturing,
    /// The cache or the driver has failed.
    #[error(transparent)]
    Cache(#[from] device_cache::Error),
    /// Host memory could not be got, pinned or copied.
    #[error(transparent)]
    Host(#[from] numa_host::Error),
}

impl Error {
    /// Whether memory has run out or a limit is reached, so that the call may succeed once some is freed.
    pub fn is_out_of_memory(&self) -> bool {
        match self {
            Self::OutOfMemory { .. } | Self::HostFull { .. } => true,
            Self::Cache(error) => error.is_out_of_memory(),
            Self::Host(error) => error.is_out_of_memory(),
            _ => false,
        }
    }
}

impl From<gpu_sys::Error> for Error {
    fn from(error: gpu_sys::Error) -> Self {
        match error.kind() {
            gpu_sys::ErrorKind::CaptureOpen => Self::Capturing,
            _ => Self::Cache(error.into()),
        }
    }
}
