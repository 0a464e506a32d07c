//! Buffers and views as the device's side of other crates' safe copies, such as those of pinned memory.

use bytemuck::Pod;
use gpu_sys::sync::Access;
use gpu_sys::{AnyStream, Cause, CopyDestination, CopyKind, CopySource, DevicePtr, Stream};

use crate::buffer::Buffer;
use crate::error::{ErrorKind, Result};
use crate::typed::{Tracked, TypedBuffer, View, ViewMut};

impl Buffer {
    fn lend_for<R>(
        &self,
        (stream, kind, access): (AnyStream<'_>, CopyKind, Access),
        copy: impl FnOnce(&Stream, DevicePtr) -> R,
    ) -> Result<R> {
        let own = self.stream();
        let is_own = match stream {
            AnyStream::Own(it) => it.is_same_as(own),
            #[cfg(feature = "cuda")]
            AnyStream::Cudarc(it) => {
                gpu_sys::RawStream::from(&**it) == own.as_raw()
                    && &gpu_sys::Device::of_context(it.context())? == own.device()
            }
            _ => false,
        };
        if !is_own {
            let why = "an untyped buffer is copied on its own stream: use `into_typed` for another";
            return Err(ErrorKind::Unsupported(why).into());
        }
        if kind == CopyKind::Blocking {
            return self.with_host(|| copy(own, self.ptr()));
        }
        let mut outcome = None;
        self.queue(&[(self, access)], |_| {
            outcome = Some(copy(own, self.ptr()));
            Ok(())
        })?;
        Ok(outcome.expect("it has run the work"))
    }
}

impl<T> View<'_, T> {
    fn lend_for<R>(
        self,
        (stream, kind, access): (AnyStream<'_>, CopyKind, Access),
        copy: impl FnOnce(&Stream, DevicePtr) -> R,
    ) -> Result<R, Cause> {
        #[cfg(feature = "cuda")]
        if let AnyStream::Cudarc(theirs) = stream
            && !self.tracked.buffer().lease().origin.is_forked()
            && let Some(user) = self.tracked.user_of(theirs)
        {
            return self.lend_for((self.tracked.stream_of(&user).into(), kind, access), copy);
        }
        let outcome = match (stream, kind) {
            (AnyStream::Own(stream), CopyKind::Queued | CopyKind::QueuedOnAdopted) => {
                Tracked::queue(stream, &[(self.tracked, access)], || copy(stream, self.ptr))
            }
            (AnyStream::Own(stream), CopyKind::Blocking) => {
                (stream.refuse_capture().map_err(Into::into))
                    .and_then(|()| self.tracked.begin(stream, access))
                    .and_then(|()| self.tracked.buffer().with_host(|| copy(stream, self.ptr)))
            }
            #[cfg(feature = "cuda")]
            _ => {
                // SAFETY: it serves one copy.
                let (theirs, own) = unsafe { stream.enter_cudarc() }?;
                self.tracked.try_begin_on(theirs, access).map(|_wait| copy(&own, self.ptr))
            }
            #[cfg(not(feature = "cuda"))]
            _ => Err(ErrorKind::Unsupported("a stream of cudarc needs the feature `cuda`").into()),
        };
        outcome.map_err(Cause::of)
    }
}

/// Implements both traits, or only the first, given how to get a length in bytes and what has `lend_for`.
macro_rules! copy_end {
    ([$($bound:tt)*] $type:ty, |$this:ident| $bytes:expr, |$how:ident, $copy:ident| $lend:expr $(, $write:expr)?) => {
        // SAFETY: each access is ordered as the buffer's own safe copies are.
        unsafe impl<T: $($bound)*> CopySource<T> for $type {
            fn byte_len(&self) -> usize {
                let $this = self;
                $bytes
            }

            unsafe fn lend<R>(
                &self,
                stream: AnyStream<'_>,
                kind: CopyKind,
                $copy: impl FnOnce(&Stream, DevicePtr) -> R,
            ) -> Result<R, Cause> {
                let ($this, $how) = (self, (stream, kind, Access::Read));
                $lend
            }
        }

        copy_end!(@write [$($bound)*] $type, |$this, $how, $copy| $lend $(, $write)?);
    };
    (@write $bounds:tt $type:ty, |$this:ident, $how:ident, $copy:ident| $lend:expr) => {};
    (@write [$($bound:tt)*] $type:ty, |$this:ident, $how:ident, $copy:ident| $lend:expr, $write:expr) => {
        // SAFETY: as for a source.
        unsafe impl<T: $($bound)*> CopyDestination<T> for $type {
            unsafe fn lend_mut<R>(
                &mut self,
                stream: AnyStream<'_>,
                kind: CopyKind,
                $copy: impl FnOnce(&Stream, DevicePtr) -> R,
            ) -> Result<R, Cause> {
                let $this = self;
                let $how = (stream, kind, $write);
                $lend
            }
        }
    };
}

copy_end!([Pod] Buffer, |it| it.len(), |how, copy| it.lend_for(how, copy).map_err(Cause::of), Access::Write);
copy_end!([] TypedBuffer<T>, |it| it.as_view().bytes(), |how, copy| it.as_view().lend_for(how, copy), Access::Write);
copy_end!([] ViewMut<'_, T>, |it| it.view.bytes(), |how, copy| it.view.lend_for(how, copy), it.access);
copy_end!([] View<'_, T>, |it| it.bytes(), |how, copy| it.lend_for(how, copy));
