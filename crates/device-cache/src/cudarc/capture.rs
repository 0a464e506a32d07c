//! A typed buffer's accesses in a capture.

use cudarc::driver::{CudaStream, sys};
use gpu_sys::sync::Access;
use gpu_sys::{OpenCapture, Stream};

use super::adopt::device_of;
use crate::captures::Accessor;
use crate::{Buffer, Result};

/// Whether the stream is known not to be captured.
#[inline]
pub(super) fn is_uncaptured(stream: &CudaStream) -> bool {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: the stream is borrowed from its owner, and `status` outlives the call.
    let outcome = unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) };
    outcome == sys::CUresult::CUDA_SUCCESS && status == none
}

/// Declares an access to the capture on `stream`, if there is one, and returns that.
///
/// `adopted` is the cache's name for the stream. The result must not outlive `stream`.
pub(super) fn declare(
    buffer: &Buffer,
    (stream, adopted): (&CudaStream, Option<&Stream>),
    access: Access,
) -> Result<Option<OpenCapture>> {
    let (named, by) = match adopted {
        Some(adopted) => (adopted.clone(), adopted.into()),
        None => {
            // SAFETY: only the result keeps it, which the caller drops in time.
            let lent = unsafe { device_of(stream.context())?.borrow_stream(stream.into()) }?;
            (lent, Accessor { handle: stream.into(), stream: None })
        }
    };
    let Some(capture) = named.capture()? else { return Ok(None) };
    buffer.access_in(&capture, by, access).map(|()| Some(capture))
}
