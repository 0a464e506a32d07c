//! Buffers and views as the host's side of cudarc's own copies.
//!
//! cudarc lets these calls report no error. If a copy cannot be made safe, the slice is empty and
//! the error is left in the context, whose next call returns it.

use bytemuck::Pod;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};
use gpu_sys::RawStream;
use gpu_sys::sync::Access;

use super::{device_of, share};
use crate::buffer::OwnedBlock;
use crate::{ErrorKind, PinnedBuffer, Result, View, ViewMut};

/// Orders one copy that is about to be queued.
fn track(owned: &OwnedBlock, cuda_stream: &CudaStream, access: Access) -> Result<()> {
    let Some(pool) = owned.usable_pool()? else { return Ok(()) };
    let stream = match pool.adopted.find(cuda_stream) {
        Some(adopted) => share(&adopted)?,
        None if RawStream::from(cuda_stream) == RawStream::DEFAULT => {
            device_of(cuda_stream)?.default_stream()?
        }
        // Only a wait on the host could protect the buffer, and cudarc skips that after any error.
        None => {
            return Err(
                ErrorKind::Cudarc("the pinned cache has not adopted the stream".into()).into()
            );
        }
    };
    owned.usage_on(&stream)?.map_or(Ok(()), |usage| usage.expect(&stream, access))
}

fn refuse<T>(stream: &CudaStream) -> (*mut [T], SyncOnDrop<'_>) {
    stream.context().record_err(CUresult::CUDA_ERROR_ILLEGAL_STATE.result());
    (std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0), SyncOnDrop::Sync(None))
}

fn begin<'a, T: Pod>(
    view: View<'_, T>,
    stream: &'a CudaStream,
    access: Access,
) -> (*mut [T], SyncOnDrop<'a>) {
    match track(view.owned, stream, access) {
        Ok(()) => (view.as_raw(), SyncOnDrop::Sync(None)),
        Err(error) => {
            tracing::warn!(%error, "a copy by cudarc is refused");
            refuse(stream)
        }
    }
}

macro_rules! host_slice {
    ($type:ty, |$this:ident, $stream:ident| $view:expr, $begin_write:expr) => {
        impl<T: Pod> HostSlice<T> for $type {
            fn len(&self) -> usize {
                Self::len(self)
            }

            unsafe fn stream_synced_slice<'a>(
                &'a self,
                stream: &'a CudaStream,
            ) -> (&'a [T], SyncOnDrop<'a>) {
                let $this = self;
                let (elements, end) = begin($view, stream, Access::Read);
                // SAFETY: they are borrowed, and the caller only hands them to this stream.
                (unsafe { &*elements }, end)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut self,
                $stream: &'a CudaStream,
            ) -> (&'a mut [T], SyncOnDrop<'a>) {
                let $this = self;
                let (elements, end) = $begin_write;
                // SAFETY: as above.
                (unsafe { &mut *elements }, end)
            }
        }
    };
}

host_slice!(PinnedBuffer<T>, |it, stream| it.as_view(), begin(it.as_view(), stream, Access::Write));
host_slice!(ViewMut<'_, T>, |it, stream| it.as_view(), begin(it.as_view(), stream, Access::Write));
// Others may be reading what a shared view shows.
host_slice!(View<'_, T>, |_it, stream| *_it, refuse(stream));
