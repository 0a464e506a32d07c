//! What can go wrong.

use std::fmt;

use bytesize::ByteSize;
use gpu_sys::DevicePtr;

use crate::ConfigError;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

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
    /// A driver call failed.
    #[error(transparent)]
    Driver(gpu_sys::Error),
    /// A setting is unknown or has a bad value.
    #[error(transparent)]
    Config(ConfigError),
    /// The pointer is not that of a live raw block.
    #[error("{0:#x} is not a live block: it was never allocated here, or is freed already")]
    UnknownPointer(DevicePtr),
    /// The name is taken.
    #[error("a pool named {0:?} exists already")]
    PoolExists(Box<str>),
    /// No event can be recorded on the stream to wait for.
    #[error("cannot wait for a stream that is being captured, or is out of this driver's reach")]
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
            _ => ErrorKind::Driver(error).into(),
        }
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        ErrorKind::Config(error).into()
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
    /// Idle in the cache, but too little or in pieces that cannot be joined.
    pub cached: usize,
    /// Freed, but other streams' work on it is not known to have finished.
    pub pending: usize,
    /// Free on the device, if the driver would say.
    pub device_free: Option<usize>,
    /// The cache's limit.
    pub limit: Option<usize>,
    /// What the cache leaves free on the device for others.
    pub headroom: usize,
    /// Reserved by the cache's other pools.
    pub other_pools: usize,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: usize| ByteSize(bytes as u64);
        let [requested, live, cached, pending] =
            [self.requested, self.live, self.cached, self.pending].map(size);
        write!(f, "out of memory on device {}: requested {requested}; ", self.device)?;
        write!(f, "{live} live, {cached} cached, {pending} pending, ")?;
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
        self.limit.map_or(Ok(()), |limit| write!(f, "; the limit is {}", size(limit)))
    }
}
