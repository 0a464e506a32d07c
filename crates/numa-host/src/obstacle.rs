//! Why memory cannot be placed as asked.

use bytesize::ByteSize;

use crate::IdSet;

/// Why memory cannot be placed as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// The kernel refused to bind, for this reason.
    #[error(
        "the kernel refused to bind memory: {0}; in a container, allow `mbind` \
         (Docker: --cap-add SYS_NICE)"
    )]
    Refused(Box<str>),
    /// Neither the firmware nor the driver says where the device is.
    #[error("the device's NUMA node is unknown; name a node in the placement")]
    UnknownDeviceNode,
    /// The process may not use the node.
    #[error(
        "this process may use node {allowed} but not node {node}; widen its cpuset or \
         `numactl --membind`"
    )]
    #[non_exhaustive]
    NotAllowed {
        /// The node that was wanted.
        node: u32,
        /// Those that the process may use.
        allowed: IdSet,
    },
    /// The node has too little memory, or none at all.
    #[error("node {node} has only {} available; free some, or choose another", ByteSize(*available))]
    #[non_exhaustive]
    NodeFull {
        /// The node that was wanted.
        node: u32,
        /// Its free and reclaimable bytes.
        available: u64,
    },
    /// The driver allocates the memory, and takes no node.
    #[error("the driver chooses where its own memory goes; use `Backing::Mapped`")]
    DriverAllocated,
}
