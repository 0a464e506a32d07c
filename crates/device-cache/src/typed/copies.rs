//! Safe copies and fills of typed buffers, on any stream.

use bytemuck::Pod;
use gpu_sys::Stream;
use gpu_sys::sync::Access;

use super::{Tracked, TypedBuffer, View, ViewMut};
use crate::error::Result;
use crate::instance::Instance;

impl Tracked {
    /// Calls `work`, which queues these accesses on `stream`, with no graph launch or end of a capture coming
    /// between. There is at least one.
    pub fn queue<R>(
        stream: &Stream,
        accesses: &[(&Self, Access)],
        work: impl FnOnce() -> R,
    ) -> Result<R> {
        let submit_lock = &accesses[0].0.buffer().lease().captures.submit_lock;
        // The accesses are ordered for one capture or for none, so that must not have changed meanwhile.
        let (_submitting, capture) = loop {
            let capture = stream.capture_id()?;
            accesses.iter().try_for_each(|&(tracked, access)| tracked.begin(stream, access))?;
            let submitting = submit_lock.shared();
            if stream.capture_id()? == capture {
                break (submitting, capture);
            }
        };
        let outcome = work();
        if capture.is_none() {
            accesses
                .iter()
                .try_for_each(|(tracked, _)| tracked.buffer().keep_if_just_captured(stream))?;
        }
        Ok(outcome)
    }
}

impl<T> ViewMut<'_, T> {
    /// Queues a copy of all of `src` to the start of these elements, on the stream of `instance`.
    pub fn copy_from<'s>(
        &mut self,
        src: impl Into<View<'s, T>>,
        instance: &Instance,
    ) -> Result<()> {
        let (src, stream) = (src.into(), instance.stream());
        let dst = self.view.slice(..src.len())?;
        // SAFETY: the stream is ordered for both accesses, and the borrows keep the ranges apart.
        let copy = || unsafe { stream.copy(dst.ptr, src.ptr, src.bytes()) };
        Ok(Tracked::queue(
            stream,
            &[(dst.tracked, self.access), (src.tracked, Access::Read)],
            copy,
        )??)
    }

    /// Queues setting these elements to zero, on the stream of `instance`.
    pub fn zero(&mut self, instance: &Instance) -> Result<()>
    where
        T: Pod,
    {
        let (dst, stream) = (self.view, instance.stream());
        // SAFETY: the stream is ordered for the write.
        let fill = || unsafe { stream.fill(dst.ptr, dst.bytes(), 0) };
        Ok(Tracked::queue(stream, &[(dst.tracked, self.access)], fill)??)
    }
}

impl<T> TypedBuffer<T> {
    /// As [`ViewMut::copy_from`].
    pub fn copy_from<'s>(
        &mut self,
        src: impl Into<View<'s, T>>,
        instance: &Instance,
    ) -> Result<()> {
        self.as_view_mut().copy_from(src, instance)
    }
}

impl<T> View<'_, T> {
    /// Declares a read by the open capture of `instance`'s stream. For the crate `graph-pool` alone.
    #[doc(hidden)]
    pub fn keep_in_capture_of(self, instance: &Instance) -> Result<()> {
        self.tracked.begin(instance.stream(), Access::Read)
    }
}
