//! Parts of a buffer, and their copies.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::Pod;
use gpu_sys::sync::Access;
use gpu_sys::{DevicePtr, Stream};

use super::{OwnedBlock, PinnedBuffer, ReadGuard, WriteGuard};
use crate::{Completion, ErrorKind, Result};

/// Some elements of a [`PinnedBuffer`], to read. Copies are ordered by the whole buffer.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) owned: &'a OwnedBlock,
    start: usize,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

/// Some elements of a [`PinnedBuffer`], to write. It borrows the whole buffer.
#[derive(Debug)]
pub struct ViewMut<'a, T>(pub(crate) View<'a, T>, PhantomData<&'a mut [T]>);

impl<'a, T: Pod> View<'a, T> {
    pub(super) fn of(buffer: &'a PinnedBuffer<T>) -> Self {
        Self { owned: &buffer.owned, start: 0, len: buffer.len(), elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of its elements.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(range, self.len)?;
        Ok(Self { start: self.start + start, len: end - start, ..self })
    }

    /// As [`PinnedBuffer::read`].
    pub fn read(self) -> Result<ReadGuard<'a, T>> {
        ReadGuard::open(self, Access::Read)
    }

    /// As [`PinnedBuffer::upload`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn upload(self, stream: &Stream, dst: DevicePtr) -> Result<Completion> {
        // SAFETY: the buffer orders and outlives the copy, and the rest is the caller's.
        self.queue(stream, Access::Read, |src, len| unsafe { stream.upload_pinned(dst, src, len) })
    }

    pub(crate) fn as_raw(&self) -> *mut [T] {
        let start = self.owned.as_ptr().cast::<T>().wrapping_add(self.start);
        std::ptr::slice_from_raw_parts_mut(start, self.len)
    }

    fn queue(
        self,
        stream: &Stream,
        access: Access,
        copy: impl FnOnce(*mut u8, usize) -> gpu_sys::Result<()>,
    ) -> Result<Completion> {
        let (Some(usage), Some(pool)) = (self.owned.usage_on(stream)?, self.owned.pool()) else {
            return Ok(Completion::DONE);
        };
        let point = usage
            .queue(stream, access, || copy(self.as_raw().cast(), self.len * size_of::<T>()))?;
        Ok(Completion::new(point.into_iter().collect(), pool.origin))
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    pub(super) fn of(buffer: &'a mut PinnedBuffer<T>) -> Self {
        Self(View::of(buffer), PhantomData)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same elements, to read.
    pub fn as_view(&self) -> View<'_, T> {
        self.0
    }

    /// Some of its elements.
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.slice(range)?, PhantomData))
    }

    /// As [`PinnedBuffer::write`].
    pub fn write(&mut self) -> Result<WriteGuard<'_, T>> {
        WriteGuard::open(ViewMut(self.0, PhantomData))
    }

    /// As [`PinnedBuffer::download`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn download(&mut self, stream: &Stream, src: DevicePtr) -> Result<Completion> {
        // SAFETY: the buffer orders and outlives the copy, and the rest is the caller's.
        self.0.queue(stream, Access::Write, |dst, len| unsafe {
            stream.download_pinned(src, dst, len)
        })
    }
}

fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => {
            let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
            Err(ErrorKind::OutOfBounds { start, end, len }.into())
        }
    }
}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} elements from {} at {:p})", self.len, self.start, self.owned.as_ptr())
    }
}
