//! One direction's two mappings.

use std::sync::Arc;

use device_cache::{Buffer, Instance};
use gpu_sys::DevicePtr;
use gpu_sys::sync::Deadline;

use crate::Result;
use crate::pacing::poll_until;
use crate::segment::Segment;

/// One side of a [`Connection`](crate::Connection). It owns both its mappings, each in a field of
/// its own, so that whichever exist are closed exactly once.
#[derive(Debug)]
pub struct Side {
    pub(super) local: Option<Buffer>,
    pub(super) remote: Option<Buffer>,
}

/// Memory that both processes have mapped, for the program's own kernels on the connection's stream.
///
/// Nothing orders those with the peer's. It is valid until the connection is destroyed or aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Its first address in this process.
    pub ptr: DevicePtr,
    /// Its length in bytes.
    pub len: usize,
}

impl Side {
    pub(super) const UNMAPPED: Self = Self { local: None, remote: None };

    /// This process's memory, from [`Stage::Offered`](crate::Stage::Offered) on.
    pub fn local(&self) -> Option<Region> {
        self.local.as_ref().map(Region::of)
    }

    /// The peer's memory, from [`Stage::Mapped`](crate::Stage::Mapped) on.
    pub fn remote(&self) -> Option<Region> {
        self.remote.as_ref().map(Region::of)
    }

    /// Waits for the work on both.
    pub(super) fn finish(&self, deadline: Deadline) -> Result<()> {
        self.local.iter().chain(&self.remote).try_for_each(|buffer| finish(buffer, deadline))
    }
}

impl Region {
    fn of(buffer: &Buffer) -> Self {
        Self { ptr: buffer.ptr(), len: buffer.len() }
    }
}

pub(super) fn finish(buffer: &Buffer, deadline: Deadline) -> Result<()> {
    let work = buffer.fence()?;
    poll_until(deadline, || Ok(work.wait_timeout(std::time::Duration::ZERO)?))
}

pub(super) fn buffer_over(segment: Arc<Segment>, instance: &Instance) -> Result<Buffer> {
    let (ptr, len) = (segment.ptr, segment.len);
    // SAFETY: the connection never lends the buffer, and its messages order its copies.
    unsafe { segment.into_buffer(instance, ptr, len) }
}
