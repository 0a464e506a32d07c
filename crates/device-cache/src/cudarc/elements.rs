//! Making typed buffers of the types that cudarc allows on a device, and reading them back.

use std::any::TypeId;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use gpu_sys::sync::Access;

use crate::typed::{TypedBuffer, View};
use crate::{ALIGNMENT, Buffer, ErrorKind, Instance, Result};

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

impl Instance {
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
        // SAFETY: it has room for them, and they are valid before they are read.
        Ok(unsafe { TypedBuffer::new(buffer, len) })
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
        // SAFETY: it has room for them, and they are valid before they are read.
        Ok(unsafe { TypedBuffer::new(buffer, len) })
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

impl<T: DeviceRepr> View<'_, T> {
    /// Copies them to the host, and waits for the buffer's own stream. If that is another thread's default stream,
    /// the calling thread's takes its place.
    pub fn download(self) -> Result<Vec<T>> {
        let (buffer, own) = (self.tracked.buffer(), self.tracked.buffer().stream());
        let stream =
            &if own.is_in_reach() { own.clone() } else { own.device().per_thread_stream()? };
        stream.refuse_capture()?;
        self.tracked.begin(stream, Access::Read)?;
        let mut elements = Vec::with_capacity(self.len());
        let spare = &mut elements.spare_capacity_mut()[..self.len()];
        // SAFETY: the stream is ordered for the read, and any bytes are valid while uninitialised.
        buffer.with_host(|| unsafe { stream.download_elements(self.ptr, spare) })??;
        // SAFETY: they were just written, and a typed buffer holds valid elements.
        unsafe { elements.set_len(self.len()) };
        Ok(elements)
    }
}

impl<T: DeviceRepr> TypedBuffer<T> {
    /// As [`View::download`].
    pub fn download(&self) -> Result<Vec<T>> {
        self.as_view().download()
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
