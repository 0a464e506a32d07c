//! Typed buffers and views as cudarc's slices and kernel arguments.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use gpu_sys::sync::Access;

use super::adopt::cuda_stream_of;
use crate::typed::{KernelArg, TypedBuffer, View, ViewMut};

// SAFETY: the argument is a device pointer, which lives for as long as the launch's arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, arg: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&arg.ptr)
    }
}

impl<'a, T> View<'a, T> {
    /// An argument for a kernel that is launched on `stream` and reads these elements.
    #[inline(always)]
    pub fn on(self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.arg_on(stream, Access::Read)
    }

    #[inline(always)]
    fn arg_on(self, stream: &'a CudaStream, access: Access) -> KernelArg<'a> {
        let ((ptr, wait), mut arg) = (self.tracked.begin_on(self.ptr, stream, access), self.arg());
        (arg.ptr, arg.wait) = (ptr, Some(wait));
        arg
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// An argument for a kernel that is launched on `stream` and may write these elements.
    #[inline(always)]
    pub fn on_mut(self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.view.arg_on(stream, self.access)
    }
}

impl<T> TypedBuffer<T> {
    /// As [`View::on`].
    #[inline(always)]
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.as_view().on(stream)
    }

    /// As [`ViewMut::on_mut`].
    #[inline(always)]
    pub fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> KernelArg<'a> {
        self.as_view_mut().on_mut(stream)
    }
}

/// Implements cudarc's traits for reading, given how to get a `View` of `$this`.
macro_rules! readable {
    ($type:ty, |$this:ident| $view:expr) => {
        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                Self::len(self)
            }

            /// The buffer's own stream if cudarc knows that, and otherwise the default one. It panics on the simulator.
            fn stream(&self) -> &Arc<CudaStream> {
                let $this = self;
                cuda_stream_of($view.tracked.buffer().lease())
            }
        }

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
                let $this = self;
                $view.tracked.begin_read_on($view.ptr, stream)
            }
        }
    };
}

readable!(TypedBuffer<T>, |buffer| buffer.as_view());
readable!(View<'_, T>, |view| view);
readable!(ViewMut<'_, T>, |it| it.view);

impl<T> DevicePtrMut<T> for TypedBuffer<T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.tracked.begin_on(self.tracked.buffer().ptr(), stream, Access::Write)
    }
}

impl<T> DevicePtrMut<T> for ViewMut<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.view.tracked.begin_on(self.view.ptr, stream, self.access)
    }
}
