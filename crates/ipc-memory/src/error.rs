//! What can go wrong.

use std::path::PathBuf;

use gpu_sys::Device;

/// The result of a call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. See [`kind`](Self::kind).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] ErrorKind);

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Nothing listens at the path.
    #[error("nothing listens at {}", .0.display())]
    NoService(PathBuf),
    /// A live socket or another kind of file is at the path.
    #[error("{} is in use", .0.display())]
    PathInUse(PathBuf),
    /// The two processes have different users, and one of them does not allow that.
    #[error("the peer is another user's process: both sides must allow that with `allow_user`")]
    AccessDenied,
    /// A ticket or a peer has this version of the format, which is not ours.
    #[error("the ticket or peer has version {0} of the format, and this is version {ours}", ours = crate::VERSION)]
    Version(u16),
    /// A ticket or message is cut short, altered, or out of place.
    #[error("a ticket or message is {0}")]
    Malformed(&'static str),
    /// The socket belongs to another kind of service, or the ticket to another pool.
    #[error("the socket belongs to another kind of service, or the ticket to another pool")]
    WrongService,
    /// The service has as many peers as it allows.
    #[error("the service has as many peers as its `max_peers` allows")]
    Busy,
    /// The ticket has been opened already, has expired, or was never issued.
    #[error("the ticket has been opened already, has expired, or was never issued")]
    StaleTicket,
    /// The peer or the GPU took longer than [`Config::timeout`](crate::Config::timeout).
    #[error("the peer or the GPU did not answer within the timeout")]
    Timeout,
    /// The peer has hung up or died.
    #[error("the peer has hung up or died")]
    PeerGone,
    /// The pool was dropped, the peer has destroyed its end in good order, or a copy was too late.
    #[error("the pool or the connection has been closed")]
    Closed,
    /// The peer's driver failed.
    #[error("a driver call failed in the peer")]
    PeerFailed,
    /// The device is full, or the pool or the service has reached its limit.
    #[error("out of shareable memory: the device is full, or the `limit` is reached")]
    OutOfMemory,
    /// This process holds as much of the service's memory as it may.
    #[error("the request exceeds the service's `quota` for one process")]
    Quota,
    /// An argument was refused.
    #[error("{0}")]
    InvalidArgument(&'static str),
    /// A system call failed.
    #[error("cannot {action}: {}", std::io::Error::from_raw_os_error(*errno))]
    #[non_exhaustive]
    System {
        /// What it was for.
        action: &'static str,
        /// Its error number.
        errno: i32,
    },
    /// This is a forked child, and the object is its parent's.
    #[error("this process is a forked child, which cannot use its parent's shared memory")]
    Forked,
    /// The cache or the driver failed in this process.
    #[error(transparent)]
    Cache(device_cache::Error),
}

/// An error, with the value that the call would have consumed.
pub type Refused<T> = gpu_sys::Refused<T, Error>;

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.0
    }

    /// Whether memory has run out or a limit is reached, so that the call may succeed once some is freed.
    pub fn is_out_of_memory(&self) -> bool {
        match self.kind() {
            ErrorKind::OutOfMemory | ErrorKind::Quota => true,
            ErrorKind::Cache(error) => error.is_out_of_memory(),
            _ => false,
        }
    }

    pub(crate) fn returning<T>(self, value: T) -> Refused<T> {
        Refused::new(self, value)
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.into_error()
    }
}

impl From<device_cache::Error> for Error {
    fn from(error: device_cache::Error) -> Self {
        use device_cache::ErrorKind::{Driver, Forked};
        Self(match error.kind() {
            Forked => ErrorKind::Forked,
            Driver(error) if error.kind() == gpu_sys::ErrorKind::OutOfMemory => {
                ErrorKind::OutOfMemory
            }
            _ => ErrorKind::Cache(error),
        })
    }
}

impl From<gpu_sys::Error> for Error {
    fn from(error: gpu_sys::Error) -> Self {
        device_cache::Error::from(error).into()
    }
}

/// Names what a system call was for.
pub(crate) fn failed_to<E: Into<std::io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let errno = error.into().raw_os_error().unwrap_or(libc::EINVAL);
        ErrorKind::System { action, errno }.into()
    }
}

pub(crate) fn require(holds: bool, otherwise: ErrorKind) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// A lock that another thread held at the fork stays locked in the child.
pub(crate) fn check_not_forked(device: &Device) -> Result<()> {
    require(!device.origin().is_forked(), ErrorKind::Forked)
}

pub(crate) fn check_same_device(device: &Device, instance: &device_cache::Instance) -> Result<()> {
    check_not_forked(device)?;
    match instance.stream().device() == device {
        true => Ok(()),
        false => Err(device_cache::Error::from(device_cache::ErrorKind::WrongDevice).into()),
    }
}
