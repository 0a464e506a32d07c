//! What can go wrong.

use bytesize::ByteSize;

use crate::{IdSet, Obstacle};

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
}

/// What went wrong. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The description of the machine is missing or malformed.
    #[error("cannot read the NUMA topology: {0}")]
    Topology(Box<str>),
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
