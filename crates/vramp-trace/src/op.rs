//! What a file says that its program did.

/// One host call.
///
/// The file's ids are replaced by *slots*, and its streams and pools by indices. All count up from
/// zero without gaps, and those of freed blocks and closed pools are used again. Pool 0 is the
/// cache itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Op {
    /// Allocate `bytes` from `pool` on `stream`, whose work then writes them.
    #[non_exhaustive]
    Alloc { slot: usize, bytes: u64, stream: usize, pool: usize },
    /// Free a block in the order of the stream `on`. `bytes` and `stream` are those of its
    /// allocation. Only an RMM log frees on another stream.
    #[non_exhaustive]
    Free { slot: usize, bytes: u64, stream: usize, on: usize },
    /// `stream` waits for the block's own stream, then reads the block. Unless this `is_last`, it
    /// may go on doing so.
    #[non_exhaustive]
    Use { slot: usize, stream: usize, is_last: bool },
    /// The host waits until `stream` is idle.
    #[non_exhaustive]
    Sync { stream: usize },
    /// `stream` waits for what the stream `on` has queued.
    #[non_exhaustive]
    Wait { stream: usize, on: usize },
    /// The recorded program was refused `bytes`. They count in no peak.
    #[non_exhaustive]
    Refused { bytes: u64, stream: usize },
    /// Return a pool's idle memory to the driver.
    #[non_exhaustive]
    Trim { pool: usize },
    /// Make a pool with memory of its own.
    #[non_exhaustive]
    OpenPool { pool: usize },
    /// Make a pool for graphs from the pool `parent`.
    #[non_exhaustive]
    OpenGraphPool { pool: usize, parent: usize },
    /// Begin to capture `stream` into a pool for graphs.
    #[non_exhaustive]
    BeginCapture { pool: usize, stream: usize },
    /// End that capture.
    #[non_exhaustive]
    EndCapture { pool: usize },
    /// Drop a pool that has no blocks, with its graphs.
    #[non_exhaustive]
    ClosePool { pool: usize },
}
