//! What can go wrong.

use bytesize::ByteSize;
use gpu_sys::Cause;

use crate::{IdSet, Obstacle, Stats};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call, which has leaked nothing. See [`kind`](Self::kind).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<ErrorKind>);

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.0
    }

    /// Whether memory has run out or a limit is reached, so that the call may succeed once some is freed.
    pub fn is_out_of_memory(&self) -> bool {
        use ErrorKind::{HostTooSmall, LimitReached, LockedMemoryLimit, System};
        matches!(
            self.kind(),
            HostTooSmall { .. }
                | LimitReached { .. }
                | LockedMemoryLimit { .. }
                | System { errno: libc::ENOMEM, .. }
        ) || self.driver_kind() == Some(gpu_sys::ErrorKind::OutOfMemory)
    }

    /// `what` is the file or the library that has failed.
    pub(crate) fn of_topology(
        what: impl std::fmt::Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        ErrorKind::Topology(Cause::new(
            format!("cannot read the NUMA topology: {what}: {source}"),
            source,
        ))
        .into()
    }

    /// Why the driver failed, if it did.
    pub fn driver_kind(&self) -> Option<gpu_sys::ErrorKind> {
        match self.kind() {
            ErrorKind::Driver(cause)
            | ErrorKind::PinningFailed { cause, .. }
            | ErrorKind::LockedMemoryLimit { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }
}

/// What went wrong. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The description of the machine is missing or malformed.
    #[error(transparent)]
    Topology(Cause),
    /// The text is no PCI address.
    #[error("{0:?} is not a PCI address such as 0000:3b:00.0")]
    BadPciAddress(Box<str>),
    /// The placement names a node that the machine lacks.
    #[error("there is no NUMA node {node}; choose from {present}")]
    #[non_exhaustive]
    NoSuchNode {
        /// The node that was named.
        node: u32,
        /// The machine's nodes.
        present: IdSet,
    },
    /// A strict placement cannot be met.
    #[error("strict placement failed: {0}. Preferred placement would go on without it")]
    Unplaceable(Obstacle),
    /// The request exceeds all the memory that the process may use.
    #[error("{} were requested, but the allowed nodes hold {} in all", size(*requested), ByteSize(*total))]
    #[non_exhaustive]
    HostTooSmall {
        /// The size of the request.
        requested: usize,
        /// The memory of the allowed nodes.
        total: u64,
    },
    /// The request does not fit under the cache's limit.
    #[error(
        "pinning {} more would pass the limit of {}, with {} live, {} pending and {} cached; raise \
         `Config::limit`, or drop buffers",
        size(*requested), size(*limit), size(stats.live_bytes), size(stats.pending_bytes), size(stats.cached_bytes)
    )]
    #[non_exhaustive]
    LimitReached {
        /// What would have to be pinned.
        requested: usize,
        /// The limit.
        limit: usize,
        /// Where the memory was.
        stats: Stats,
    },
    /// The driver would not pin, and the process's locked-memory limit is too low for the request.
    #[error(
        "cannot pin {} beside {}, and the locked-memory limit is {}; raise it with `ulimit -l` \
         (Docker: --ulimit memlock=-1). {cause}",
        size(*requested), size(*pinned), ByteSize(*limit)
    )]
    #[non_exhaustive]
    LockedMemoryLimit {
        /// What was to be pinned.
        requested: usize,
        /// What this cache has pinned.
        pinned: usize,
        /// The limit.
        limit: u64,
        /// The driver's error.
        #[source]
        cause: gpu_sys::Error,
    },
    /// The driver would not pin, for another reason.
    #[error("cannot pin {}: {cause}; {}", size(*requested), advice(cause))]
    #[non_exhaustive]
    PinningFailed {
        /// What was to be pinned.
        requested: usize,
        /// The driver's error.
        #[source]
        cause: gpu_sys::Error,
    },
    /// The size in bytes, or the last address, overflows.
    #[error("the size of the request overflows")]
    SizeOverflow,
    /// The range does not lie in the buffer.
    #[error("the elements {start}..{end} do not lie among {len}")]
    #[non_exhaustive]
    OutOfBounds {
        /// The first element of the range.
        start: usize,
        /// The first past it.
        end: usize,
        /// The length of the buffer.
        len: usize,
    },
    /// The two sides of a copy differ in length.
    #[error("cannot copy {src} elements to {dst}; slice the longer side")]
    #[non_exhaustive]
    LengthMismatch {
        /// The elements of the source.
        src: usize,
        /// Those of the destination.
        dst: usize,
    },
    /// The pointer is not that of a live raw block.
    #[error("{0:#x} is not a live block: it was never allocated here, or is freed already")]
    UnknownPointer(usize),
    /// The buffer has no owner of the type that was asked for.
    #[error("the buffer is not registered memory with an owner of that type")]
    NotRegistered,
    /// A graph may copy from or to the buffer at any time.
    #[error("a graph may use the buffer at any time; destroy it and let its launches finish first")]
    HeldByGraph,
    /// An earlier copy's end cannot be found.
    #[error(
        "cannot wait for an earlier copy, since no event could be recorded after it; end its \
         stream's capture, and synchronise the device"
    )]
    Unordered,
    /// The stream or device belongs to another driver than the cache.
    #[error("the stream or device belongs to another driver than the pinned memory")]
    WrongDriver,
    /// The device's side of a copy cannot be used on that stream.
    #[error(transparent)]
    DeviceSide(Cause),
    /// A stream of cudarc cannot be used, or its context holds an error.
    #[error(transparent)]
    Cudarc(Cause),
    /// This is a forked child, and the memory is its parent's.
    #[error("this process is a forked child, which cannot use its parent's pinned memory")]
    Forked,
    /// Another driver call failed.
    #[error(transparent)]
    Driver(gpu_sys::Error),
    /// A system call failed.
    #[error("{call} failed: {}", std::io::Error::from_raw_os_error(*errno))]
    #[non_exhaustive]
    System {
        /// Its name.
        call: &'static str,
        /// Its error number.
        errno: i32,
    },
}

/// An error, with the value that the failed call was given. `?` turns it into an [`Error`].
pub type Refused<T> = gpu_sys::Refused<T, Error>;

fn advice(cause: &gpu_sys::Error) -> &'static str {
    match cause.kind() {
        gpu_sys::ErrorKind::OutOfMemory => "free host memory, or trim other caches",
        gpu_sys::ErrorKind::AlreadyRegistered => "unregister what overlaps it first",
        _ => {
            "the memory must be writable, and where the driver cannot register any, use `Backing::Driver`"
        }
    }
}

pub(crate) fn check_not_forked(origin: gpu_sys::Origin) -> Result<()> {
    if origin.is_forked() { Err(ErrorKind::Forked.into()) } else { Ok(()) }
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

pub(crate) fn system(call: &'static str) -> impl Fn(std::io::Error) -> Error {
    move |error| {
        ErrorKind::System { call, errno: error.raw_os_error().unwrap_or(libc::EINVAL) }.into()
    }
}

impl From<ErrorKind> for Error {
    #[cold]
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(kind))
    }
}

impl From<gpu_sys::Error> for Error {
    fn from(error: gpu_sys::Error) -> Self {
        let is_forked = error.kind() == gpu_sys::ErrorKind::Forked;
        if is_forked { ErrorKind::Forked } else { ErrorKind::Driver(error) }.into()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.into_error()
    }
}
