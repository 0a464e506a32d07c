//! What the simulator objects to.

use crate::{Call, DevicePtr, StreamId};

/// Something that a real GPU might get wrong without saying so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Hazard {
    /// Two streams touch the same physical bytes in no fixed order, and at least one writes.
    #[error("work on {later:?} at {ptr:#x} is not ordered after work on {earlier:?}")]
    #[non_exhaustive]
    Race {
        /// Where the later access begins.
        ptr: DevicePtr,
        /// The stream whose work was queued first.
        earlier: StreamId,
        /// The stream that did not wait for it.
        later: StreamId,
    },
    /// Work touches an address that is not mapped, not accessible, or past its allocation.
    #[error("work on {stream:?} touches {ptr:#x}, where it has no memory")]
    #[non_exhaustive]
    BadAccess {
        /// The first bad address.
        ptr: DevicePtr,
        /// The stream of the work.
        stream: StreamId,
    },
    /// A mapping or pinned memory was removed before the host had seen the work on it finish.
    #[error("{ptr:#x} was unmapped under work on {stream:?}")]
    #[non_exhaustive]
    UnmapUnderWork {
        /// Where the mapping began.
        ptr: DevicePtr,
        /// The stream of the work.
        stream: StreamId,
    },
    /// Host memory was unmapped while it was registered, so copies use pages that the host no
    /// longer sees. This shows at the next call on those addresses, if they hold a whole page.
    #[error("host memory at {address:#x} was unmapped while it was registered")]
    #[non_exhaustive]
    StaleRegistration {
        /// Where the registration begins.
        address: usize,
    },
    /// The body of a [stand-in kernel](crate::StandInKernel) has panicked, or changed the length of what it writes.
    #[error("a stand-in kernel on {stream:?} has failed")]
    #[non_exhaustive]
    KernelFailed {
        /// The stream that it was launched on.
        stream: StreamId,
    },
    /// A call was given a handle that is destroyed or was never made.
    #[error("{call:?} was given a dead handle")]
    #[non_exhaustive]
    DeadHandle {
        /// The call.
        call: Call,
    },
}

const KEPT: usize = 1000;

#[derive(Default)]
pub(super) struct Hazards {
    first: Vec<Hazard>,
    count: u64,
}

impl Hazards {
    pub fn report(&mut self, hazard: Hazard) {
        self.count += 1;
        if self.first.len() < KEPT {
            self.first.push(hazard);
        }
    }

    pub fn first(&self) -> &[Hazard] {
        &self.first
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}
