//! The data of a snapshot. Within a version, fields are only added, and may then be missing.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// One device's cache, with its named and private pools.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Whose memory it is.
    pub device: Device,
    /// The streams that the rest refers to by index.
    pub streams: Vec<Stream>,
    /// The cache and its named pools in the order of their making, then the private pools.
    pub pools: Vec<Pool>,
    /// The request whose refusal caused the snapshot, if one did.
    pub refusal: Option<Refusal>,
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// Its number in the process.
    pub ordinal: usize,
    /// What the driver calls it.
    pub name: String,
    /// All its memory.
    pub total_bytes: u64,
    /// What no program had reserved, if the driver would say.
    pub free_bytes: Option<u64>,
}

/// A queue of GPU work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stream {
    /// Its `CUstream`, unless the cache had let go of it.
    pub handle: Option<u64>,
}

/// The memory of one pool: the cache, a named pool or a private one.
///
/// Each byte of its `backing` is in exactly one of `blocks`, `pending` and `free`. All ranges are
/// of *primary* addresses, at which pages stay mapped for life. [`runs`](Self::runs) lays them out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pool {
    /// Which pool it is.
    pub kind: PoolKind,
    /// The name of its strategy.
    pub strategy: String,
    /// The sum of its live blocks' requested sizes. It is exact even where theirs are unknown.
    pub requested_bytes: u64,
    /// Device memory held. Beyond its `backing`, that is what the driver's pool has cached, or
    /// what the driver has refused to take back.
    pub reserved_bytes: u64,
    /// The bytes of its `backing` that are asleep. They have their addresses, and are not reserved.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub sleeping_bytes: u64,
    /// What it has got from the driver.
    pub backing: Vec<Backing>,
    /// Its live blocks.
    pub blocks: Vec<Block>,
    /// Freed blocks that are held for other streams.
    pub pending: Vec<Pending>,
    /// Its idle ranges.
    pub free: Vec<Free>,
}

/// The kinds of pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PoolKind {
    /// The cache itself.
    Main,
    /// A named pool.
    Named(String),
    /// A pool for graphs.
    #[non_exhaustive]
    Private {
        /// The number of its `PoolId`.
        id: u64,
        /// The named pool that it was made from, or none for the cache itself.
        parent: Option<String>,
    },
}

impl PoolKind {
    /// A [`Private`](Self::Private) pool.
    pub fn private(id: u64, parent: Option<String>) -> Self {
        Self::Private { id, parent }
    }
}

/// One allocation of the driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Backing {
    /// Its addresses.
    pub range: Range<u64>,
    /// How it was got.
    pub kind: BackingKind,
    /// Whether it was got for blocks of up to 1 MiB.
    pub is_small: bool,
    /// Whether it is in host memory. It then counts as spilled, and not as reserved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_on_host: bool,
}

/// The ways to get memory from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BackingKind {
    /// A mapped page. A block may go on into the next one.
    Page,
    /// A plain allocation.
    Segment,
    /// A block of the driver's own pool.
    DriverPool,
}

/// The memory of a live buffer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Block {
    /// The pointer that the program has. For a stitched block it lies in none of the pieces.
    pub ptr: u64,
    /// The bytes asked for. A cache that does not track keeps no such figure for a plain block,
    /// whose size is then at most 255 bytes more.
    pub requested_bytes: Option<u64>,
    /// The stream whose order it follows.
    pub stream: usize,
    /// The ranges that it occupies, in address order. Only a stitched block has several.
    pub pieces: Vec<Range<u64>>,
    /// Where it was allocated, if the cache tracks or the pool is private.
    pub site: Option<Site>,
}

/// A line of code, and the tag that was in force there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Site {
    /// The innermost tag.
    pub tag: Option<String>,
    /// The source file.
    pub file: String,
    /// The line, counted from one.
    pub line: u32,
    /// The column, counted from one.
    pub column: u32,
}

/// A freed block on which other streams' work is not known to have finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pending {
    /// The stream that had it.
    pub stream: usize,
    /// The ranges that it occupies.
    pub pieces: Vec<Range<u64>>,
    /// The streams that it waits for, as far as they have an instance of this cache.
    pub awaited: Vec<usize>,
}

/// Idle memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Free {
    /// Its addresses.
    pub range: Range<u64>,
    /// The stream that has it cached, if any. That stream's work may still use it.
    pub stream: Option<usize>,
}

/// A request for which there was no memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// Its size.
    pub requested_bytes: u64,
    /// The pool that refused it.
    pub pool: PoolKind,
    /// The stream that asked.
    pub stream: usize,
    /// Where it was made, if the cache tracks.
    pub site: Option<Site>,
    /// The text of the error.
    pub message: String,
}

impl Snapshot {
    /// A snapshot with no pool yet.
    pub fn new(device: Device) -> Self {
        Self { device, streams: Vec::new(), pools: Vec::new(), refusal: None }
    }
}

impl Device {
    /// A device whose free memory is not known.
    pub fn new(ordinal: usize, name: &str, total_bytes: u64) -> Self {
        Self { ordinal, name: name.into(), total_bytes, free_bytes: None }
    }
}

impl Stream {
    /// A stream with this handle.
    pub fn new(handle: Option<u64>) -> Self {
        Self { handle }
    }
}

impl Pool {
    /// A pool with no memory yet.
    pub fn new(kind: PoolKind, strategy: String) -> Self {
        let (backing, blocks, pending, free) = Default::default();
        Self {
            kind,
            strategy,
            requested_bytes: 0,
            reserved_bytes: 0,
            sleeping_bytes: 0,
            backing,
            blocks,
            pending,
            free,
        }
    }

    /// The bytes of its `backing` that are on the host.
    pub fn spilled_bytes(&self) -> u64 {
        self.backing.iter().filter(|it| it.is_on_host).map(|it| len(&it.range)).sum()
    }

    /// What its live blocks occupy.
    pub fn live_bytes(&self) -> u64 {
        self.blocks.iter().map(Block::size).sum()
    }

    /// What its pending blocks occupy.
    pub fn pending_bytes(&self) -> u64 {
        self.pending.iter().flat_map(|it| &it.pieces).map(len).sum()
    }

    /// The sum of its idle ranges.
    pub fn free_bytes(&self) -> u64 {
        self.free.iter().map(|it| len(&it.range)).sum()
    }
}

impl Backing {
    /// An allocation at these addresses.
    pub fn new(range: Range<u64>, kind: BackingKind, is_small: bool) -> Self {
        Self { range, kind, is_small, is_on_host: false }
    }
}

impl Block {
    /// A block of which neither the requested size nor the site is known.
    pub fn new(ptr: u64, stream: usize, pieces: Vec<Range<u64>>) -> Self {
        Self { ptr, requested_bytes: None, stream, pieces, site: None }
    }

    /// The bytes that it occupies.
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(len).sum()
    }

    /// Whether the program sees it through a second mapping of its pages.
    pub fn is_stitched(&self) -> bool {
        !self.pieces.iter().any(|piece| piece.contains(&self.ptr))
    }
}

impl Site {
    /// A site with no tag.
    pub fn new(file: &str, line: u32, column: u32) -> Self {
        Self { tag: None, file: file.into(), line, column }
    }
}

impl Pending {
    /// A block of `stream` that waits for the streams `awaited`.
    pub fn new(stream: usize, pieces: Vec<Range<u64>>, awaited: Vec<usize>) -> Self {
        Self { stream, pieces, awaited }
    }
}

impl Free {
    /// An idle range.
    pub fn new(range: Range<u64>, stream: Option<usize>) -> Self {
        Self { range, stream }
    }
}

impl Refusal {
    /// A refusal whose site is not known.
    pub fn new(requested_bytes: u64, pool: PoolKind, stream: usize, message: String) -> Self {
        Self { requested_bytes, pool, stream, site: None, message }
    }
}

fn is_zero(bytes: &u64) -> bool {
    *bytes == 0
}

pub(crate) fn len(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}
