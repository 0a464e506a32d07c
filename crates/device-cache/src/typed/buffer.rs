//! An owned array on the device.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::view::element_count;
use super::{KernelArg, Tracked, View, ViewMut};
use crate::buffer::{Buffer, Fence};
use crate::error::{Refused, Result};
use crate::instance::Instance;

/// An array of `T` on the device, in place of cudarc's `CudaSlice`.
///
/// On its own stream an access costs one driver query. On another, the first access after a write makes that
/// stream wait, as a write does for earlier readers. A graph that captures an access keeps the memory until it
/// is destroyed.
pub struct TypedBuffer<T> {
    pub(crate) tracked: Tracked,
    len: usize,
    elements: PhantomData<fn() -> T>,
}

impl Buffer {
    /// The same memory as an array of plain data. It is refused unless it is whole, aligned elements.
    pub fn into_typed<T: Pod>(self) -> Result<TypedBuffer<T>, Refused<Self>> {
        match element_count::<T>(self.ptr(), self.len()) {
            // SAFETY: it holds as many, and any bytes are a `T`.
            Ok(len) => Ok(unsafe { TypedBuffer::new(self, len) }),
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}

impl<T> TypedBuffer<T> {
    /// # Safety
    /// The buffer must have room for `len` aligned elements, which must be valid before they are read.
    #[inline(always)]
    pub(crate) unsafe fn new(buffer: Buffer, len: usize) -> Self {
        Self { tracked: Tracked::new(buffer), len, elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// All its elements, to read.
    #[inline]
    pub fn as_view(&self) -> View<'_, T> {
        View::of(&self.tracked, self.len)
    }

    /// All its elements, to write.
    #[inline]
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(&mut self.tracked, self.len)
    }

    /// Some of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.as_view().slice(range)
    }

    /// Some of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.as_view_mut().into_slice(range)
    }

    /// As [`ViewMut::split_at_mut`].
    pub fn split_at_mut(&mut self, middle: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
        self.as_view_mut().split_at_mut(middle)
    }

    /// As [`View::read_on`].
    #[inline]
    pub fn read_on(&self, instance: &Instance) -> Result<KernelArg<'_>> {
        self.as_view().read_on(instance)
    }

    /// As [`ViewMut::write_on`].
    #[inline]
    pub fn write_on(&mut self, instance: &Instance) -> Result<KernelArg<'_>> {
        self.as_view_mut().write_on(instance)
    }

    /// The work queued so far on every stream that has touched it.
    pub fn fence(&self) -> Result<Fence> {
        self.tracked.fence()
    }

    /// As [`Buffer::record_last_use`], for every stream that has touched it. Without this, their work up to
    /// the drop counts. A later access is still safe.
    pub fn record_last_uses(&mut self) {
        self.tracked.record_last_uses();
    }

    /// As [`Buffer::free_on`].
    pub fn free_on(self, instance: &Instance) -> Result<()> {
        self.tracked.into_buffer().free_on(instance)
    }
}

impl<T: Pod> TypedBuffer<T> {
    /// The same memory as bytes. Its own stream is made to wait for the others that have touched it, which
    /// is refused during a capture of that stream.
    pub fn into_bytes(mut self) -> Result<Buffer, Refused<Self>> {
        match self.tracked.gather() {
            Ok(()) => Ok(self.tracked.into_buffer()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// The same memory as other plain data. It is refused unless it is whole, aligned elements.
    pub fn cast<U: Pod>(self) -> Result<TypedBuffer<U>, Refused<Self>> {
        match self.as_view().cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(TypedBuffer { tracked: self.tracked, len, elements: PhantomData }),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// As [`Buffer::resize`], in elements.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        // Other streams must wait anew for its own, where the new bytes' last owner may be at work.
        self.tracked.gather()?;
        self.tracked.buffer_mut().resize(len.saturating_mul(size_of::<T>()))?;
        self.len = len;
        Ok(())
    }
}

impl<'a, T> From<&'a TypedBuffer<T>> for View<'a, T> {
    fn from(buffer: &'a TypedBuffer<T>) -> Self {
        buffer.as_view()
    }
}

impl<T> fmt::Debug for TypedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TypedBuffer({} elements in {:?})", self.len, self.tracked.buffer())
    }
}
