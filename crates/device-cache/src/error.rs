//! What can go wrong.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use bytesize::ByteSize;
use gpu_sys::{Cause, DevicePtr};

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call, with the value that it was to consume.
pub type Refused<T> = gpu_sys::Refused<T, Error>;

/// A failed call, after which the cache stays usable. See [`kind`](Self::kind).
///
/// It is one pointer wide. A wider error would keep every allocation's result out of registers.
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
        match self.kind() {
            ErrorKind::OutOfMemory(_) => true,
            ErrorKind::Driver(error) => error.is_out_of_memory(),
            _ => false,
        }
    }

    /// What went wrong, by value.
    pub fn into_kind(self) -> ErrorKind {
        *self.0
    }
}

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Neither the cache nor the device has room, within the limit.
    #[error(transparent)]
    OutOfMemory(OutOfMemory),
    /// The size overflows once rounded and aligned.
    #[error("a request for {0} bytes overflows")]
    SizeOverflow(usize),
    /// The alignment is not a power of two.
    #[error("an alignment of {0} is not a power of two")]
    BadAlignment(usize),
    /// A stream or buffer belongs to another device.
    #[error("the stream or buffer belongs to another device")]
    WrongDevice,
    /// A copy does not fit in its buffer.
    #[error("{len} bytes at offset {offset} do not fit in a buffer of {buffer_len}")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where the copy begins in the buffer.
        offset: usize,
        /// The length of the copy.
        len: usize,
        /// The length of the buffer.
        buffer_len: usize,
    },
    /// The bytes do not make whole, aligned elements of the type.
    #[error("{len} bytes at {ptr:#x} are no array of {element}")]
    #[non_exhaustive]
    BadCast {
        /// Their first address.
        ptr: DevicePtr,
        /// Their number.
        len: usize,
        /// The name of the type.
        element: &'static str,
    },
    /// A graph has captured a growable buffer with this many bytes, so it cannot shrink below that.
    #[error(
        "a graph uses the first {0} bytes of the buffer: drop it before shrinking the buffer further"
    )]
    KeptByGraph(usize),
    /// A driver call failed.
    #[error(transparent)]
    Driver(gpu_sys::Error),
    /// A graph capture, launch or pool was misused.
    #[error(transparent)]
    Capture(CaptureError),
    /// A setting is unknown or has a bad value.
    #[error(transparent)]
    Config(ConfigError),
    /// A trace or a snapshot cannot be written.
    #[error(transparent)]
    File(FileError),
    /// The pointer is not that of a live raw block.
    #[error("{0:#x} is not a live block: it was never allocated here, or is freed already")]
    UnknownPointer(DevicePtr),
    /// A block was asked for at an address where the stream has not that much idle memory.
    #[error("the stream has no idle memory of that length at {0:#x}")]
    NotIdle(DevicePtr),
    /// The memory is asleep, so nothing can be allocated in it or launched on it.
    #[error("{0} is asleep: wake it first")]
    Asleep(Box<str>),
    /// The driver has refused to map a page again while spilled memory was
    /// [moved](crate::DeviceCache::unspill). Its bytes are safe, but out of reach.
    #[error(
        "a page could not be mapped again: use none of the memory until `unspill` has succeeded"
    )]
    Unmapped,
    /// The name is taken.
    #[error("a pool named {0:?} exists already")]
    PoolExists(Box<str>),
    /// No event can be recorded on the stream to wait for, or none that the waiting one may use.
    #[error("cannot wait across the edge of a capture, or for a stream out of this driver's reach")]
    Unordered,
    /// The stream or context cannot be used with this cache.
    #[error("{0}")]
    Unsupported(&'static str),
    /// This is a forked child, and the cache is its parent's.
    #[error("this process is a forked child, which cannot use its parent's GPU memory")]
    Forked,
    /// [`check_invariants`](crate::DeviceCache::check_invariants) found a bug in the cache.
    #[error("the cache is corrupt: {0}")]
    Corrupt(Box<str>),
}

/// How a graph capture, launch or pool was misused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CaptureError {
    /// The legacy default stream can neither begin nor join a capture.
    #[error("the legacy default stream cannot be captured: use another stream")]
    DefaultStream,
    /// The call needs a stream that is not being captured. Captures do not nest.
    #[error("the stream is being captured already, which this call does not allow")]
    Capturing,
    /// The call needs the capture to be open.
    #[error("the stream is not being captured")]
    NotCapturing,
    /// This call or an earlier one is not allowed during a capture, which now gives no graph.
    #[error("the capture is broken by a call that it does not allow, such as a wait on the host")]
    Broken,
    /// A stream did work in the capture, and the stream that began it did not wait for that.
    #[error("a stream was forked from the captured one and not joined: wait for it before the end")]
    Unjoined,
    /// The pool has a capture open.
    #[error("the graph pool is in use by an open capture")]
    PoolBusy,
    /// The work would race, and cannot be made to wait.
    #[error("a buffer of the graph is used on a stream that is being captured or is out of reach")]
    Unordered,
    /// A live buffer overlaps a block of the layout.
    #[error("the live buffer at {0:#x} is in the way of the saved layout")]
    InTheWay(DevicePtr),
    /// The layout was saved from another pool.
    #[error("the layout was saved from another graph pool")]
    WrongPool,
}

/// A setting that is unknown or has a bad value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ConfigError {
    pub(crate) key: Box<str>,
    pub(crate) message: Box<str>,
}

impl ConfigError {
    /// The key at fault, as it was written.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub(crate) fn bad_value(key: &str, value: impl fmt::Display, valid: &str) -> Self {
        Self {
            key: key.into(),
            message: format!("bad value `{value}` for `{key}`: expected {valid}").into(),
        }
    }
}

/// A trace or a snapshot cannot be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileError {
    path: PathBuf,
    kind: io::ErrorKind,
    cause: Cause,
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot write {}: {}", self.path.display(), self.cause)
    }
}

impl std::error::Error for FileError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.source()
    }
}

impl FileError {
    pub(crate) fn new(path: &Path, error: io::Error) -> Self {
        Self { path: path.into(), kind: error.kind(), cause: Cause::new(error.to_string(), error) }
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kind of the cause.
    pub fn kind(&self) -> io::ErrorKind {
        self.kind
    }
}

#[inline]
pub(crate) fn check_not_forked(origin: gpu_sys::Origin) -> Result<()> {
    if origin.is_forked() { Err(ErrorKind::Forked.into()) } else { Ok(()) }
}

impl From<ErrorKind> for Error {
    #[cold]
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(kind))
    }
}

impl From<gpu_sys::Error> for Error {
    fn from(error: gpu_sys::Error) -> Self {
        match error.kind() {
            gpu_sys::ErrorKind::Forked => ErrorKind::Forked.into(),
            gpu_sys::ErrorKind::DefaultStreamCapture => CaptureError::DefaultStream.into(),
            gpu_sys::ErrorKind::Capturing => CaptureError::Capturing.into(),
            gpu_sys::ErrorKind::CaptureBroken => CaptureError::Broken.into(),
            gpu_sys::ErrorKind::CaptureUnjoined => CaptureError::Unjoined.into(),
            _ => ErrorKind::Driver(error).into(),
        }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.into_error()
    }
}

impl From<CaptureError> for Error {
    fn from(error: CaptureError) -> Self {
        ErrorKind::Capture(error).into()
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        ErrorKind::Config(error).into()
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        ErrorKind::File(error).into()
    }
}

/// Where the memory was when a request was refused. All sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's ordinal.
    pub device: usize,
    /// The size of the request.
    pub requested: usize,
    /// Held by live buffers.
    pub live: usize,
    /// Idle in the cache.
    pub cached: usize,
    /// The part of that in pages or segments that also hold a live buffer. It can neither be joined
    /// into a longer block nor be returned to the driver.
    pub unjoinable: usize,
    /// Freed, but other streams' work on it is not known to have finished.
    pub pending: usize,
    /// Free on the device, if the driver would say.
    pub device_free: Option<usize>,
    /// The cache's limit.
    pub limit: Option<usize>,
    /// What the cache leaves free on the device for others.
    pub headroom: usize,
    /// Reserved by the cache's other pools, named or private.
    pub other_pools: usize,
    /// The host pages of the cache and all its pools. No other figure here counts those.
    pub spilled: usize,
    /// Why it did not get such pages, if the cache [spills](crate::Config::spill).
    pub not_spilled: Option<NotSpilled>,
    /// The file with the [snapshot](crate::Config::oom_snapshot) of this point, if one was written.
    pub snapshot: Option<PathBuf>,
}

/// Why a request got no host pages.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotSpilled {
    /// More than [`spill`](crate::Config::spill) bytes would be on the host.
    #[error("that would exceed `spill`, which is {}", ByteSize(*.0 as u64))]
    Limit(usize),
    /// The host, or a control group of the process, can spare only so many bytes.
    #[error("the host or the process's control group can spare only {}", ByteSize(*.0 as u64))]
    HostFull(usize),
    /// The driver makes no host pages, or has no room for them.
    #[error("the driver has refused host pages, which need CUDA 12.2 ({0})")]
    Driver(gpu_sys::Error),
    /// The driver has no room to map them.
    #[error("the driver has no room to map host pages")]
    NoMapping,
    /// The pool holds segments, and not pages.
    #[error("only the strategy `paged` can, and no pool of plain memory or with its own allocator")]
    NoPages,
    /// It is for a growable buffer.
    #[error("it is for a growable buffer")]
    Growable,
    /// It was made under [`no_spill`](crate::no_spill).
    #[error("it was asked for in a scope without spill")]
    Scope,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: usize| ByteSize(bytes as u64);
        let [requested, live, cached, pending] =
            [self.requested, self.live, self.cached, self.pending].map(size);
        write!(f, "out of memory on device {}: requested {requested}; ", self.device)?;
        write!(f, "{live} live, {cached} cached")?;
        if self.unjoinable > 0 {
            write!(
                f,
                " ({} of it shares pages with live blocks and cannot be joined)",
                size(self.unjoinable)
            )?;
        }
        write!(f, ", {pending} pending, ")?;
        match self.device_free {
            Some(free) => write!(f, "{} free on the device", size(free))?,
            None => write!(f, "an unknown amount free on the device")?,
        }
        if self.headroom > 0 {
            write!(f, " with a headroom of {}", size(self.headroom))?;
        }
        if self.other_pools > 0 {
            write!(f, "; other pools hold {}", size(self.other_pools))?;
        }
        self.limit.map_or(Ok(()), |limit| write!(f, "; the limit is {}", size(limit)))?;
        if self.spilled > 0 {
            write!(f, "; {} more is on the host", size(self.spilled))?;
        }
        self.not_spilled.iter().try_for_each(|why| write!(f, "; it cannot spill, since {why}"))?;
        self.snapshot.iter().try_for_each(|path| write!(f, "; a snapshot is in {}", path.display()))
    }
}
