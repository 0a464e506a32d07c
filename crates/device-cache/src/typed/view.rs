//! Borrowed parts of a typed buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use gpu_sys::DevicePtr;
use gpu_sys::sync::Access;

use super::{KernelArg, Tracked};
use crate::error::{ErrorKind, Result};
use crate::instance::Instance;

/// Elements of a [`TypedBuffer`](super::TypedBuffer), to read. Accesses are ordered by the whole buffer.
pub struct View<'a, T> {
    pub(crate) tracked: &'a Tracked,
    pub(crate) ptr: DevicePtr,
    len: usize,
    elements: PhantomData<fn() -> T>,
}

/// Elements of a [`TypedBuffer`](super::TypedBuffer), to write.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    pub(crate) view: View<'a, T>,
    /// It tells whether the buffer is split, so that others may be writing the rest.
    pub(crate) access: Access,
}

/// How many elements of `T` the `len` bytes at `ptr` make.
pub(super) fn element_count<T>(ptr: DevicePtr, len: usize) -> Result<usize> {
    let is_array = len.is_multiple_of(size_of::<T>()) && ptr.is_multiple_of(align_of::<T>() as u64);
    let bad = || ErrorKind::BadCast { ptr, len, element: std::any::type_name::<T>() }.into();
    len.checked_div(size_of::<T>()).filter(|_| is_array).ok_or_else(bad)
}

impl<'a, T> View<'a, T> {
    #[inline]
    pub(super) fn of(tracked: &'a Tracked, len: usize) -> Self {
        Self { tracked, ptr: tracked.buffer().ptr(), len, elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of these elements.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let bytes = |elements: usize| elements.saturating_mul(size_of::<T>());
        if start > end || end > self.len {
            let (offset, len) = (bytes(start), bytes(end.saturating_sub(start)));
            return Err(ErrorKind::OutOfBounds { offset, len, buffer_len: bytes(self.len) }.into());
        }
        Ok(Self { ptr: self.ptr + bytes(start) as u64, len: end - start, ..self })
    }

    /// The same bytes as other plain data. It is refused unless they are whole, aligned elements.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>>
    where
        T: Pod,
    {
        let len = element_count::<U>(self.ptr, self.bytes())?;
        Ok(View { tracked: self.tracked, ptr: self.ptr, len, elements: PhantomData })
    }

    /// An argument for a kernel that reads these elements, and is launched on the stream of `instance`.
    #[inline]
    pub fn read_on(self, instance: &Instance) -> Result<KernelArg<'a>> {
        self.tracked.begin(instance.stream(), Access::Read).map(|()| self.arg())
    }

    #[inline(always)]
    pub(crate) fn arg(self) -> KernelArg<'a> {
        KernelArg::new(self.tracked.buffer(), self.ptr, self.bytes())
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<'a, T> ViewMut<'a, T> {
    #[inline]
    pub(super) fn of(tracked: &'a mut Tracked, len: usize) -> Self {
        Self { view: View::of(tracked, len), access: Access::Write }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// These elements, to read.
    pub fn as_view(&self) -> View<'_, T> {
        self.view
    }

    /// Some of these elements, for a while.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Ok(ViewMut { view: self.view.slice(range)?, access: self.access })
    }

    /// Some of these elements, for as long as the whole.
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { view: self.view.slice(range)?, ..self })
    }

    /// The elements before `middle` and the rest, for one kernel or for two, on any streams and threads.
    pub fn split_at_mut(self, middle: usize) -> Result<(Self, Self)> {
        let part = |view| Self { view, access: Access::WritePart };
        let parts = (part(self.view.slice(..middle)?), part(self.view.slice(middle..)?));
        self.view.tracked.share();
        Ok(parts)
    }

    /// As [`View::cast`].
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>>
    where
        T: Pod,
    {
        Ok(ViewMut { view: self.view.cast()?, access: self.access })
    }

    /// An argument for a kernel that may write these elements, and is launched on the stream of `instance`.
    #[inline]
    pub fn write_on(self, instance: &Instance) -> Result<KernelArg<'a>> {
        self.view.tracked.begin(instance.stream(), self.access).map(|()| self.view.arg())
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} elements at {:#x})", self.len, self.ptr)
    }
}
