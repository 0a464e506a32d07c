//! The two files of a process.

use std::path::PathBuf;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// A `Header`, and then the `SiteCounts` of each site.
pub(crate) const COUNTS_FILE: &str = "counts";
/// A line of JSON for the `Process`, and then one for the `Stack` of each site.
pub(crate) const SITES_FILE: &str = "sites";

/// Further call stacks share one site for each kind, with no frames.
pub(crate) const MAX_STACKS: usize = 1 << 14;
pub(crate) const MAX_SITES: usize = MAX_STACKS + Kind::ExecutableGraph as usize + 1;
pub(crate) const MAX_SAMPLES: usize = 64;

/// Numbers a process's call sites from zero.
pub type SiteId = usize;

/// The ways to ask for memory that vramp serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// `cuMemAlloc`.
    Plain,
    /// `cuMemAllocPitch`.
    Pitched,
    /// `cuMemAllocAsync` and `cuMemAllocFromPoolAsync`.
    StreamOrdered,
    /// `cuMemHostAlloc` and `cuMemAllocHost`.
    Pinned,
}

/// What can leak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are CUDA's")]
pub enum Kind {
    DeviceMemory,
    Array,
    PinnedMemory,
    Registration,
    IpcMapping,
    Stream,
    Event,
    Graph,
    // `MAX_SITES` relies on this being the last.
    ExecutableGraph,
}

impl Call {
    /// In the order of [`Log::calls`](crate::Log::calls).
    pub const ALL: [Self; 4] = [Self::Plain, Self::Pitched, Self::StreamOrdered, Self::Pinned];
}

/// One return address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The program or the library that it is in.
    pub module: PathBuf,
    /// The address as that file has it, wherever the file was loaded.
    pub address: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: u32,
    pub name: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Stack {
    pub kind: Kind,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// For each `Call`, how many vramp has served and how many went to the driver.
    pub served: [u64; Call::ALL.len()],
    pub passed: [u64; Call::ALL.len()],
    /// How much of each site's history is filled in.
    pub samples: u64,
    /// Not zero if the process has used the GPU without the stand-in.
    pub is_bypassed: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SiteCounts {
    pub live: u64,
    pub live_bytes: u64,
    /// What `live` was at equal steps of the program's progress.
    pub history: [u32; MAX_SAMPLES],
}
