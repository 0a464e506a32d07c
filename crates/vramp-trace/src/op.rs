//! What a file says that its program did.

/// One host call.
///
/// The file's ids are replaced by *slots*, and its streams and pools by indices. All count up from
/// zero without gaps, and those of freed blocks and closed pools are used again. Pool 0 is the
/// cache itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Allocate `bytes` from `pool` on `stream`, whose work then writes them.
    #[non_exhaustive]
    Alloc {
        /// The block.
        slot: usize,
        /// The size asked for.
        bytes: u64,
        /// The calling stream.
        stream: usize,
        /// The pool.
        pool: usize,
    },
    /// Free a block in the order of the stream `on`. `bytes` and `stream` are those of its
    /// allocation. Only an RMM log frees on another stream.
    #[non_exhaustive]
    Free {
        /// The block.
        slot: usize,
        /// The size asked for.
        bytes: u64,
        /// The block's stream.
        stream: usize,
        /// The freeing stream.
        on: usize,
    },
    /// `stream` waits for the block's own stream, then reads the block. Unless this `is_last`, it
    /// may go on doing so.
    #[non_exhaustive]
    Use {
        /// The block.
        slot: usize,
        /// The calling stream.
        stream: usize,
        /// Whether this is that stream's last use of it.
        is_last: bool,
    },
    /// The host waits until `stream` is idle.
    #[non_exhaustive]
    Sync {
        /// The calling stream.
        stream: usize,
    },
    /// `stream` waits for what the stream `on` has queued.
    #[non_exhaustive]
    Wait {
        /// The calling stream.
        stream: usize,
        /// The stream waited for.
        on: usize,
    },
    /// The recorded program was refused `bytes`. They count in no peak.
    #[non_exhaustive]
    Refused {
        /// The size asked for.
        bytes: u64,
        /// The calling stream.
        stream: usize,
    },
    /// Return a pool's idle memory to the driver.
    #[non_exhaustive]
    Trim {
        /// The pool.
        pool: usize,
    },
    /// Put a pool and its graph pools to sleep.
    #[non_exhaustive]
    Sleep {
        /// The pool.
        pool: usize,
    },
    /// Wake them.
    #[non_exhaustive]
    Wake {
        /// The pool.
        pool: usize,
    },
    /// Make a pool with memory of its own.
    #[non_exhaustive]
    OpenPool {
        /// The pool.
        pool: usize,
        /// Whether it is made in order to sleep.
        is_region: bool,
    },
    /// Make a pool for graphs from the pool `parent`.
    #[non_exhaustive]
    OpenGraphPool {
        /// The pool.
        pool: usize,
        /// The pool whose limit it shares.
        parent: usize,
    },
    /// Begin to capture `stream` into a pool for graphs.
    #[non_exhaustive]
    BeginCapture {
        /// The pool.
        pool: usize,
        /// The calling stream.
        stream: usize,
    },
    /// End that capture.
    #[non_exhaustive]
    EndCapture {
        /// The pool.
        pool: usize,
    },
    /// Drop a pool that has no blocks, with its graphs.
    #[non_exhaustive]
    ClosePool {
        /// The pool.
        pool: usize,
    },
}
