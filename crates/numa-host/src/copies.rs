//! Safe copies from and to device memory that orders its own accesses.
//!
//! The stream is an instance of `device-cache`, or one of `gpu-sys` or cudarc. A slice of cudarc needs the last.

use bytemuck::Pod;
use gpu_sys::CopyKind::{Blocking, Queued};
use gpu_sys::{AnyStream, Cause, CopyDestination, CopyKind, CopySource};

use crate::buffer::{OwnedBlock, check_same_len};
use crate::{Completion, ErrorKind, PinnedBuffer, PinnedCache, Result, View, ViewMut};

/// The elements of `T` that it holds. A rest of bytes counts as one more than any buffer has.
fn len_of<T>(memory: &impl CopySource<T>) -> usize {
    let (bytes, size) = (memory.byte_len(), size_of::<T>().max(1));
    if bytes.is_multiple_of(size) { bytes / size } else { usize::MAX }
}

/// For a copy of this buffer that does not block.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn kind_on(stream: AnyStream<'_>, owned: &OwnedBlock) -> CopyKind {
    match stream {
        #[cfg(feature = "cuda")]
        AnyStream::Cudarc(stream)
            if owned
                .usable_pool()
                .is_ok_and(|pool| pool.is_none_or(|it| it.adopted.find(stream).is_some())) =>
        {
            CopyKind::QueuedOnAdopted
        }
        _ => Queued,
    }
}

fn flatten<R>(outcome: Result<Result<R>, Cause>) -> Result<R> {
    outcome.map_err(ErrorKind::DeviceSide)?
}

impl<T: Pod> View<'_, T> {
    /// As [`PinnedBuffer::upload_to`].
    pub fn upload_to<'s>(
        self,
        stream: impl Into<AnyStream<'s>>,
        dst: &mut impl CopyDestination<T>,
    ) -> Result<Completion> {
        check_same_len(self.len(), len_of(dst))?;
        let stream = stream.into();
        let kind = kind_on(stream, self.owned);
        // SAFETY: it is as long, and orders and outlives the work on this stream.
        flatten(unsafe { dst.lend_mut(stream, kind, |stream, dst| self.upload(stream, dst)) })
    }
}

impl<T: Pod> ViewMut<'_, T> {
    /// As [`PinnedBuffer::download_from`].
    pub fn download_from<'s>(
        &mut self,
        stream: impl Into<AnyStream<'s>>,
        src: &impl CopySource<T>,
    ) -> Result<Completion> {
        check_same_len(len_of(src), self.len())?;
        let stream = stream.into();
        let kind = kind_on(stream, self.0.owned);
        // SAFETY: as for `upload_to`.
        flatten(unsafe { src.lend(stream, kind, |stream, src| self.download(stream, src)) })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// Queues a copy of it to `dst`, which must be as long: a buffer or a view of `device-cache`, or a slice of
    /// cudarc. The stream is an instance, or a stream of `gpu-sys` or cudarc.
    pub fn upload_to<'s>(
        &self,
        stream: impl Into<AnyStream<'s>>,
        dst: &mut impl CopyDestination<T>,
    ) -> Result<Completion> {
        self.as_view().upload_to(stream, dst)
    }

    /// Queues a copy from `src`, which must be as long.
    pub fn download_from<'s>(
        &mut self,
        stream: impl Into<AnyStream<'s>>,
        src: &impl CopySource<T>,
    ) -> Result<Completion> {
        self.as_view_mut().download_from(stream, src)
    }
}

impl PinnedCache {
    /// As [`upload`](Self::upload), to device memory of the same length.
    #[track_caller]
    pub fn upload_to<'s, T: Pod>(
        &self,
        stream: impl Into<AnyStream<'s>>,
        src: &[T],
        dst: &mut impl CopyDestination<T>,
    ) -> Result<Completion> {
        check_same_len(src.len(), len_of(dst))?;
        // SAFETY: as for `View::upload_to`.
        flatten(unsafe {
            dst.lend_mut(stream.into(), Blocking, |stream, dst| self.upload(stream, src, dst))
        })
    }

    /// As [`download`](Self::download), from device memory of the same length.
    #[track_caller]
    pub fn download_from<'s, T: Pod>(
        &self,
        stream: impl Into<AnyStream<'s>>,
        src: &impl CopySource<T>,
        dst: &mut [T],
    ) -> Result<()> {
        check_same_len(len_of(src), dst.len())?;
        // SAFETY: as for `View::upload_to`.
        flatten(unsafe {
            src.lend(stream.into(), Blocking, |stream, src| self.download(stream, src, dst))
        })
    }

    /// Queues a copy of `src` now, and gives its elements once that has finished, under any runtime.
    ///
    /// The future borrows nothing, and dropping it only discards the copy. A captured copy gives an error.
    #[track_caller]
    pub fn download_async<'s, T: Pod + Send + Sync>(
        &self,
        stream: impl Into<AnyStream<'s>>,
        src: &impl CopySource<T>,
    ) -> Download<T> {
        let queued = self.alloc(src.byte_len() / size_of::<T>().max(1)).and_then(
            |mut buffer: PinnedBuffer<T>| {
                check_same_len(len_of(src), buffer.len())?;
                let copy = |stream: &gpu_sys::Stream, src| {
                    stream.refuse_capture()?;
                    // SAFETY: as for `View::upload_to`.
                    unsafe { buffer.download(stream, src) }
                };
                // SAFETY: it queues one copy.
                let end = flatten(unsafe { src.lend(stream.into(), Queued, copy) })?;
                Ok((buffer, end))
            },
        );
        Box::pin(async move {
            let (buffer, end) = queued?;
            end.await?;
            Ok(buffer.read()?.to_vec())
        })
    }
}

/// The elements that [`PinnedCache::download_async`] has copied.
pub type Download<T> = std::pin::Pin<Box<dyn Future<Output = Result<Vec<T>>> + Send>>;
