//! Fills, copies and comparisons.

use cudarc::driver::sys;

use super::context::Context;
use super::functions::cu;
use super::kernels::Kernels;
use crate::backend::Transfer;
use crate::{Call, Error, ErrorKind, Result};

/// # Safety
/// The stream must be live, and the memory too until the work has finished.
pub(super) unsafe fn queue(
    context: &Context,
    kernels: &Kernels,
    stream: sys::CUstream,
    transfer: Transfer,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        let upload = |dst, src: *const u8, len| {
            context.call(Call::Copy, || (cu().cuMemcpyHtoDAsync_v2)(dst, src.cast(), len, stream))
        };
        let download = |dst: *mut u8, src, len| {
            context.call(Call::Copy, || (cu().cuMemcpyDtoHAsync_v2)(dst.cast(), src, len, stream))
        };
        let wait =
            |()| context.call(Call::SynchronizeStream, || (cu().cuStreamSynchronize)(stream));
        match transfer {
            Transfer::FillBytes { dst, len, value } => {
                context.call(Call::Fill, || (cu().cuMemsetD8Async)(dst, value, len, stream))
            }
            Transfer::FillWords { dst, words, value } => {
                context.call(Call::Fill, || (cu().cuMemsetD32Async)(dst, value, words, stream))
            }
            Transfer::Copy { dst, src, len } => {
                context.call(Call::Copy, || (cu().cuMemcpyDtoDAsync_v2)(dst, src, len, stream))
            }
            Transfer::UploadPinned { dst, src, len } => upload(dst, src, len),
            Transfer::DownloadPinned { dst, src, len } => download(dst, src, len),
            Transfer::Upload { dst, src, len } => upload(dst, src, len).and_then(wait),
            Transfer::Download { dst, src, len } => download(dst, src, len).and_then(wait),
            Transfer::StandIn(_) => Err(Error::new(
                ErrorKind::NotSupported,
                "a stand-in kernel runs only on the simulator",
            )),
            Transfer::CountUnequal { src, words, value, counter } => {
                kernels.count_unequal(context, stream, (src, words, value, counter))
            }
        }
    }
}
