//! A call, as it waits to be written.

use std::sync::Arc;

use gpu_sys::StreamId;
use vramp_snapshot::shortage::Shortage;

use crate::placement::Key;
use crate::tracking::CallSite;

pub(crate) type PoolNumber = u32;

/// Each is one row of the trace, except `Site`.
#[derive(Debug)]
pub(crate) enum Row {
    Alloc {
        key: Key,
        len: u64,
        stream: StreamId,
        pool: PoolNumber,
    },
    Refuse {
        len: u64,
        stream: StreamId,
        pool: PoolNumber,
        shortage: Box<Shortage>,
    },
    /// Where the `Alloc` or `Refuse` right after it was called.
    Site(Arc<CallSite>),
    Free {
        key: Key,
    },
    Use {
        key: Key,
        stream: StreamId,
    },
    Share {
        key: Key,
        stream: StreamId,
    },
    Wait {
        stream: StreamId,
        awaited: StreamId,
    },
    Trim {
        pool: PoolNumber,
    },
    Sleep {
        pool: PoolNumber,
    },
    Wake {
        pool: PoolNumber,
    },
    Pool {
        pool: PoolNumber,
        declared: Box<Declared>,
    },
    Begin {
        stream: StreamId,
        pool: PoolNumber,
    },
    Finish {
        stream: StreamId,
        pool: PoolNumber,
    },
    Close {
        pool: PoolNumber,
    },
}

// Each row passes from one CPU's cache to another's.
const _: () = assert!(size_of::<Row>() <= 32);

#[derive(Debug)]
pub(crate) enum Declared {
    Named { name: Box<str>, is_region: bool },
    Private { parent: PoolNumber },
}
