//! Borrowed parts of a typed buffer, and cudarc's traits for them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use gpu_sys::sync::Access;

use super::TypedBuffer;
use super::access::Tracked;

use crate::{ErrorKind, Result};

/// Elements of a [`TypedBuffer`], to read.
pub struct View<'a, T> {
    tracked: &'a Tracked,
    ptr: CUdeviceptr,
    len: usize,
    elements: PhantomData<fn() -> T>,
}

/// Elements of a [`TypedBuffer`], to write.
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>);

/// A pointer for one kernel launch. Keep it until the launch, which must be on the stream named.
///
/// cudarc does not tell an argument its stream, so buffers are passed in this form.
#[derive(Debug)]
#[must_use = "pass it to the launch with `arg`"]
pub struct KernelArg<'a> {
    ptr: CUdeviceptr,
    _access: SyncOnDrop<'a>,
}

// SAFETY: the argument is a device pointer, which lives for as long as the launch's arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, arg: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&arg.ptr)
    }
}

impl<'a, T> View<'a, T> {
    #[inline]
    pub(super) fn of(buffer: &'a TypedBuffer<T>) -> Self {
        let tracked = &buffer.tracked;
        Self { tracked, ptr: tracked.buffer().ptr(), len: buffer.len(), elements: PhantomData }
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

    /// An argument for a kernel that is launched on `stream` and reads these elements.
    #[inline(always)]
    pub fn on(self, stream: &'a CudaStream) -> KernelArg<'a> {
        let (ptr, _access) = self.tracked.begin(self.ptr, stream, Access::Read);
        KernelArg { ptr, _access }
    }

    /// Copies them to the host, and waits for the buffer's own stream.
    pub fn download(self) -> Result<Vec<T>>
    where
        T: DeviceRepr,
    {
        let stream = self.tracked.buffer().stream();
        stream.refuse_capture()?;
        let (ptr, _access) = self.tracked.begin(self.ptr, self.tracked.own_stream(), Access::Read);
        if ptr != self.ptr {
            return Err(ErrorKind::Unordered.into());
        }
        let mut elements = Vec::with_capacity(self.len);
        let spare = &mut elements.spare_capacity_mut()[..self.len];
        // SAFETY: the stream is ordered for the read, and any bytes are valid while uninitialised.
        self.tracked.buffer().with_host(|| unsafe { stream.download_elements(self.ptr, spare) })?;
        // SAFETY: they were just written, and a typed buffer holds valid elements.
        unsafe { elements.set_len(self.len) };
        Ok(elements)
    }
}

impl<'a, T> ViewMut<'a, T> {
    #[inline]
    pub(super) fn of(buffer: &'a mut TypedBuffer<T>) -> Self {
        Self(View::of(buffer))
    }

    /// These elements, to read.
    pub fn as_view(&self) -> View<'_, T> {
        self.0
    }

    /// Some of these elements, for a while.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice(range).map(ViewMut)
    }

    /// Some of these elements, for as long as the whole.
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// An argument for a kernel that is launched on `stream` and may write these elements.
    #[inline(always)]
    pub fn on_mut(self, stream: &'a CudaStream) -> KernelArg<'a> {
        let (ptr, _access) = self.0.tracked.begin(self.0.ptr, stream, Access::Write);
        KernelArg { ptr, _access }
    }
}

/// Implements cudarc's traits for reading, given how to get a `View` of `$this`.
macro_rules! readable {
    ($type:ty, |$this:ident| $view:expr) => {
        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                let $this = self;
                $view.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                let $this = self;
                $view.tracked.own_stream()
            }
        }

        // SAFETY: `Tracked` orders each access, and the buffer's free after them all.
        unsafe impl<T> gpu_sys::TrustedSlice for $type {}

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
                let $this = self;
                $view.tracked.begin_read($view.ptr, stream)
            }
        }
    };
}

readable!(TypedBuffer<T>, |buffer| buffer.as_view());
readable!(View<'_, T>, |view| view);
readable!(ViewMut<'_, T>, |view| view.0);

impl<T> DevicePtrMut<T> for TypedBuffer<T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.tracked.begin(self.tracked.buffer().ptr(), stream, Access::Write)
    }
}

impl<T> DevicePtrMut<T> for ViewMut<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.tracked.begin(self.0.ptr, stream, Access::Write)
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
