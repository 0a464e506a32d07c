//! Safe copies from and to cudarc's device slices.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use gpu_sys::{Stream, TrustedSlice};

use super::share;
use crate::buffer::check_same_len;
use crate::{Completion, ErrorKind, PinnedBuffer, PinnedCache, Result, View, ViewMut};

/// Makes its context current, as cudarc does before it asks a slice for its address.
fn enter(stream: &Arc<CudaStream>, [from, to]: [usize; 2]) -> Result<Stream> {
    check_same_len(from, to)?;
    let shared = share(stream)?;
    let bound = stream.context().bind_to_thread();
    bound.map_err(|error| {
        ErrorKind::Cudarc(gpu_sys::Cause::new(format!("cudarc failed: {:?}", error.0), error))
    })?;
    Ok(shared)
}

/// Runs `copy` while `dst` is ready to be written with `len` elements on the stream.
fn writing<T, R>(
    stream: &Arc<CudaStream>,
    (dst, len): (&mut (impl DevicePtrMut<T> + TrustedSlice), usize),
    copy: impl FnOnce(&Stream, gpu_sys::DevicePtr) -> Result<R>,
) -> Result<R> {
    let shared = enter(stream, [len, dst.len()])?;
    let (ptr, _in_use) = dst.device_ptr_mut(stream);
    copy(&shared, ptr)
}

/// As `writing`, for a read.
fn reading<T, R>(
    stream: &Arc<CudaStream>,
    (src, len): (&(impl DevicePtr<T> + TrustedSlice), usize),
    copy: impl FnOnce(&Stream, gpu_sys::DevicePtr) -> Result<R>,
) -> Result<R> {
    let shared = enter(stream, [src.len(), len])?;
    let (ptr, _in_use) = src.device_ptr(stream);
    copy(&shared, ptr)
}

impl<T: Pod> View<'_, T> {
    /// As [`PinnedBuffer::upload_to`].
    pub fn upload_to(
        self,
        stream: &Arc<CudaStream>,
        dst: &mut (impl DevicePtrMut<T> + TrustedSlice),
    ) -> Result<Completion> {
        // SAFETY: the slice is as long, and orders and outlives the work on this stream.
        writing(stream, (dst, self.len()), |stream, dst| unsafe { self.upload(stream, dst) })
    }
}

impl<T: Pod> ViewMut<'_, T> {
    /// As [`PinnedBuffer::download_from`].
    pub fn download_from(
        &mut self,
        stream: &Arc<CudaStream>,
        src: &(impl DevicePtr<T> + TrustedSlice),
    ) -> Result<Completion> {
        // SAFETY: as for `upload_to`.
        reading(stream, (src, self.len()), |stream, src| unsafe { self.download(stream, src) })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// Queues a copy of it to `dst`, which must be as long.
    pub fn upload_to(
        &self,
        stream: &Arc<CudaStream>,
        dst: &mut (impl DevicePtrMut<T> + TrustedSlice),
    ) -> Result<Completion> {
        self.as_view().upload_to(stream, dst)
    }

    /// Queues a copy from `src`, which must be as long.
    pub fn download_from(
        &mut self,
        stream: &Arc<CudaStream>,
        src: &(impl DevicePtr<T> + TrustedSlice),
    ) -> Result<Completion> {
        self.as_view_mut().download_from(stream, src)
    }
}

impl PinnedCache {
    /// As [`upload`](Self::upload), to a slice of the same length.
    #[track_caller]
    pub fn upload_to<T: Pod>(
        &self,
        stream: &Arc<CudaStream>,
        src: &[T],
        dst: &mut (impl DevicePtrMut<T> + TrustedSlice),
    ) -> Result<Completion> {
        let (shared, (ptr, _in_use)) =
            (enter(stream, [src.len(), dst.len()])?, dst.device_ptr_mut(stream));
        // SAFETY: as for `View::upload_to`.
        unsafe { self.upload(&shared, src, ptr) }
    }

    /// As [`download`](Self::download), from a slice of the same length.
    #[track_caller]
    pub fn download_from<T: Pod>(
        &self,
        stream: &Arc<CudaStream>,
        src: &(impl DevicePtr<T> + TrustedSlice),
        dst: &mut [T],
    ) -> Result<()> {
        let (shared, (ptr, _in_use)) =
            (enter(stream, [src.len(), dst.len()])?, src.device_ptr(stream));
        // SAFETY: as for `View::upload_to`.
        unsafe { self.download(&shared, ptr, dst) }
    }
}
