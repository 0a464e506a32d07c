//! An owned array on the device.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::access::Tracked;
use super::{CudaInstance, KernelArg, View, ViewMut};
use crate::{ALIGNMENT, Buffer, ErrorKind, Instance, Result};

/// An array of `T` in a cache's memory, in place of cudarc's `CudaSlice`.
///
/// On its own stream an access costs one driver query. On another adopted stream, the first access
/// after a write makes that stream wait, as a write does for earlier readers. A graph that captures
/// an access keeps the memory until it is destroyed.
pub struct TypedBuffer<T> {
    pub(super) tracked: Tracked,
    len: usize,
    elements: PhantomData<fn() -> T>,
}

fn is_number<T: 'static>() -> bool {
    macro_rules! ids {
        ($($number:ty)*) => { [$(TypeId::of::<$number>()),*] };
    }
    #[cfg(feature = "f16")]
    if ids!(half::f16 half::bf16).contains(&TypeId::of::<T>()) {
        return true;
    }
    ids!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64).contains(&TypeId::of::<T>())
}

impl CudaInstance {
    /// Allocates `len` elements that hold whatever the memory held.
    ///
    /// # Safety
    /// They must be written before they are read as `T`, unless any bytes are a valid `T`. In a
    /// graph's pool, that holds anew after each launch of another graph.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn alloc_uninit<T: DeviceRepr>(&self, len: usize) -> Result<TypedBuffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let buffer = match align_of::<T>() {
            ..=ALIGNMENT => self.alloc(bytes)?,
            align => self.alloc_aligned(bytes, align)?,
        };
        Ok(TypedBuffer { tracked: Tracked::new(buffer), len, elements: PhantomData })
    }

    /// Allocates `len` elements, and queues setting them to zero.
    ///
    /// During a capture they are not zero until the graph has run. There `T` must be a primitive
    /// integer or float, or with the feature `f16` a half type, for which any bytes are valid.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits + 'static>(
        &self,
        len: usize,
    ) -> Result<TypedBuffer<T>> {
        // SAFETY: the elements are written below, or else are numbers.
        let typed = unsafe { self.alloc_uninit::<T>(len) }?;
        let mut buffer = typed.tracked.into_buffer();
        let is_captured =
            |buffer: &Buffer| !is_number::<T>() && buffer.existing_keep_alive().is_some();
        if !is_captured(&buffer) {
            buffer.fill(0)?;
        }
        if is_captured(&buffer) {
            let why = "in a capture, only integers and floats can be zeroed: use alloc_uninit";
            return Err(ErrorKind::Unsupported(why).into());
        }
        Ok(TypedBuffer { tracked: Tracked::new(buffer), len, elements: PhantomData })
    }

    /// Allocates a copy of `src`, and waits for the stream.
    #[track_caller]
    pub fn upload<T: DeviceRepr>(&self, src: &[T]) -> Result<TypedBuffer<T>> {
        self.stream().refuse_capture()?;
        // SAFETY: the elements are written below, before anything can read them.
        let typed = unsafe { self.alloc_uninit::<T>(src.len()) }?;
        // SAFETY: the buffer is new and as long as `src`, and this is its own stream.
        unsafe { self.stream().upload_elements(typed.tracked.buffer().ptr(), src) }?;
        Ok(typed)
    }
}

impl<T> TypedBuffer<T> {
    /// Its bytes, on which nothing may be queued. For the crate `gpu-sleep` alone.
    #[doc(hidden)]
    pub fn untyped(&self, _: crate::internals::Internals) -> &Buffer {
        self.tracked.buffer()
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
        View::of(self)
    }

    /// All its elements, to write.
    #[inline]
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self)
    }

    /// Some of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.as_view().slice(range)
    }

    /// Some of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.as_view_mut().into_slice(range)
    }

    /// An argument for a kernel that is launched on `stream` and reads the buffer.
    #[inline(always)]
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.as_view().on(stream)
    }

    /// An argument for a kernel that is launched on `stream` and may write the buffer.
    #[inline(always)]
    pub fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.as_view_mut().on_mut(stream)
    }

    /// Copies it to the host, and waits for its own stream.
    pub fn download(&self) -> Result<Vec<T>>
    where
        T: DeviceRepr,
    {
        self.as_view().download()
    }

    /// As [`Buffer::record_last_use`](crate::Buffer::record_last_use), for every stream that has
    /// touched it. Without this, their work up to the drop counts. A later access is still safe.
    pub fn record_last_uses(&mut self) {
        self.tracked.record_last_uses();
    }

    /// As [`Buffer::free_on`](crate::Buffer::free_on).
    pub fn free_on(self, instance: &Instance) -> Result<()> {
        self.tracked.into_buffer().free_on(instance)
    }
}

impl<T> fmt::Debug for TypedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TypedBuffer({} elements in {:?})", self.len, self.tracked.buffer())
    }
}

#[cfg(all(test, feature = "f16"))]
mod tests {
    use super::is_number;

    #[test]
    fn any_bytes_are_a_half_but_not_a_bool() {
        assert!(is_number::<half::f16>() && is_number::<half::bf16>() && !is_number::<bool>());
    }
}
