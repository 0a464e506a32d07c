//! The device's side of a safe copy, so that the pinned memory of one crate can meet the buffers of another.

#[cfg(feature = "cuda")]
use std::sync::Arc;

#[cfg(feature = "cuda")]
use cudarc::driver::CudaStream;

use crate::{Cause, DevicePtr, Stream};

/// A stream of this crate or of cudarc. References to either convert to it, and so do the instances of `device-cache`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum AnyStream<'a> {
    /// One of this crate.
    Own(&'a Stream),
    /// One of cudarc.
    #[cfg(feature = "cuda")]
    Cudarc(&'a Arc<CudaStream>),
}

/// How long a copy keeps its caller, and whether a graph may replay it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKind {
    /// It is queued in a few driver calls, and a capture can record it if the graph then keeps this memory.
    Queued,
    /// The same, on a stream for whose captures an `unsafe` call has answered. So the graph need not keep it.
    QueuedOnAdopted,
    /// It waits for the stream on the way, and is refused during a capture.
    Blocking,
}

/// Device memory that safe code may copy elements of `T` from.
///
/// cudarc's slices implement it, and so do the buffers and views of `device-cache`. cudarc's own traits would not
/// do: they are safe, and so could give any address.
///
/// # Safety
/// The address must be that of `byte_len` bytes. Work on them that `copy` queues on the stream which it is given must
/// be ordered with all other accesses. The memory must not be freed or reused ahead of that work.
#[diagnostic::on_unimplemented(
    note = "a wrapper around a device slice needs `unsafe impl CopySource`"
)]
pub unsafe trait CopySource<T> {
    /// Its length in bytes.
    fn byte_len(&self) -> usize;

    /// Calls `copy` with the stream and its address, once that stream may read it.
    ///
    /// # Safety
    /// `copy` must use the stream for nothing but copies of this kind, and for finding their end.
    unsafe fn lend<R>(
        &self,
        stream: AnyStream<'_>,
        kind: CopyKind,
        copy: impl FnOnce(&Stream, DevicePtr) -> R,
    ) -> Result<R, Cause>;
}

/// Device memory that safe code may copy elements of `T` to.
///
/// # Safety
/// As for [`CopySource`].
pub unsafe trait CopyDestination<T>: CopySource<T> {
    /// As [`lend`](CopySource::lend), once the stream may write it.
    ///
    /// # Safety
    /// As for that, and what is written must be valid elements.
    unsafe fn lend_mut<R>(
        &mut self,
        stream: AnyStream<'_>,
        kind: CopyKind,
        copy: impl FnOnce(&Stream, DevicePtr) -> R,
    ) -> Result<R, Cause>;
}

impl<'a> From<&'a Stream> for AnyStream<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self::Own(stream)
    }
}
