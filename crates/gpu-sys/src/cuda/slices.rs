//! cudarc's streams, and its device slices as the ends of safe copies.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, UnifiedSlice, UnifiedView, UnifiedViewMut,
};

use crate::{
    AnyStream, Cause, CopyDestination, CopyKind, CopySource, Device, Driver, Error, ErrorKind,
    RawStream, Result, Stream,
};

impl Device {
    /// The device of one of cudarc's contexts, which must be a primary one.
    pub fn of_context(context: &CudaContext) -> Result<Self> {
        if !context.is_primary() {
            let message = "only a device's primary context can be used";
            return Err(Error::new(ErrorKind::NotSupported, message));
        }
        Driver::cuda()?.device(context.ordinal())
    }
}

impl From<&CudaStream> for RawStream {
    fn from(stream: &CudaStream) -> Self {
        Self::from_ptr(stream.cu_stream().cast())
    }
}

impl<'a> From<&'a Arc<CudaStream>> for AnyStream<'a> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self::Cudarc(stream)
    }
}

impl<'a> From<&&'a Arc<CudaStream>> for AnyStream<'a> {
    fn from(stream: &&'a Arc<CudaStream>) -> Self {
        Self::Cudarc(stream)
    }
}

impl<'a> AnyStream<'a> {
    /// cudarc's stream and this crate's name for it, for one copy. Its context is made current, as cudarc does
    /// before it asks a slice for its address. For the crate `device-cache` alone.
    ///
    /// # Safety
    /// The second must not reach a graph pool or an instance.
    #[doc(hidden)]
    pub unsafe fn enter_cudarc(self) -> Result<(&'a CudaStream, Stream), Cause> {
        let Self::Cudarc(stream) = self else {
            return Err("a slice of cudarc must be copied on a stream of cudarc".into());
        };
        let bound = stream.context().bind_to_thread();
        bound.map_err(|error| Cause::new(format!("cudarc failed: {:?}", error.0), error))?;
        // SAFETY: cudarc destroys the stream only with its last owner.
        let borrow =
            |it: Device| unsafe { it.borrow_stream_from((&**stream).into(), stream.clone()) };
        let own = Device::of_context(stream.context()).and_then(borrow);
        Ok((stream, own.map_err(Cause::of)?))
    }
}

/// As [`AnyStream::enter_cudarc`], with the same duty. It refuses a capture, whose graph cannot keep a slice of cudarc alive.
unsafe fn enter_for_slice(
    stream: AnyStream<'_>,
    kind: CopyKind,
) -> Result<(&CudaStream, Stream), Cause> {
    // SAFETY: passed on to the caller.
    let (theirs, own) = unsafe { stream.enter_cudarc() }?;
    match kind != CopyKind::QueuedOnAdopted && own.is_capturing().map_err(Cause::of)? {
        true => {
            Err("a graph would not keep a slice of cudarc: adopt the stream to capture this copy"
                .into())
        }
        false => Ok((theirs, own)),
    }
}

macro_rules! sources {
    ($($slice:ty),*) => {$(
        // SAFETY: cudarc's own copies rely on the same.
        unsafe impl<T> CopySource<T> for $slice {
            fn byte_len(&self) -> usize {
                self.num_bytes()
            }

            unsafe fn lend<R>(
                &self,
                stream: AnyStream<'_>,
                kind: CopyKind,
                copy: impl FnOnce(&Stream, crate::DevicePtr) -> R,
            ) -> Result<R, Cause> {
                // SAFETY: it serves one copy.
                let (theirs, own) = unsafe { enter_for_slice(stream, kind) }?;
                let (ptr, _in_use) = self.device_ptr(theirs);
                Ok(copy(&own, ptr))
            }
        }
    )*};
}

macro_rules! destinations {
    ($($slice:ty),*) => {$(
        // SAFETY: as for a source.
        unsafe impl<T> CopyDestination<T> for $slice {
            unsafe fn lend_mut<R>(
                &mut self,
                stream: AnyStream<'_>,
                kind: CopyKind,
                copy: impl FnOnce(&Stream, crate::DevicePtr) -> R,
            ) -> Result<R, Cause> {
                // SAFETY: it serves one copy.
                let (theirs, own) = unsafe { enter_for_slice(stream, kind) }?;
                let (ptr, _in_use) = self.device_ptr_mut(theirs);
                Ok(copy(&own, ptr))
            }
        }
    )*};
}

sources!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
sources!(UnifiedSlice<T>, UnifiedView<'_, T>, UnifiedViewMut<'_, T>);
destinations!(CudaSlice<T>, CudaViewMut<'_, T>, UnifiedSlice<T>, UnifiedViewMut<'_, T>);
