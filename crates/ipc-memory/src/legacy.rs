//! Opening the legacy handles of other programs.

use device_cache::{Buffer, Instance};
use gpu_sys::LegacyHandle;

use crate::error::check_not_forked;
use crate::registry::{self, Name};
use crate::segment::Segment;
use crate::{ErrorKind, Result};

/// A buffer over `len` bytes at `offset` in the allocation behind a handle from any CUDA program.
///
/// The allocation is opened once for all its buffers. After the last of them and its work, the
/// device's next [`synchronize`](gpu_sys::Device::synchronize) or a trim closes it.
///
/// # Safety
/// The other program must keep the memory until then, and order its work on those bytes with this
/// one's. CUDA promises nothing if it dies first.
pub unsafe fn open_legacy(
    instance: &Instance,
    handle: LegacyHandle,
    offset: usize,
    len: usize,
) -> Result<Buffer> {
    let device = instance.stream().device();
    check_not_forked(device)?;
    let open = || Segment::import(device, 0, (Some(handle.to_bytes()), None));
    let segment = registry::find_or_add(Name::Legacy(handle), device, open)?;
    let outside = ErrorKind::InvalidArgument("the range does not lie in the handle's allocation");
    let ptr = segment.ptr_to(offset as u64, len as u64).ok_or(outside)?;
    // SAFETY: the segment keeps the range mapped, and the rest is the caller's.
    unsafe { segment.into_buffer(instance, ptr, len) }
}
