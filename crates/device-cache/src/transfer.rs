//! Safe fills and copies. All of them are queued on the buffer's own stream.
//!
//! In a capture, the graph keeps the buffers of a fill or a copy alive.

use gpu_sys::sync::Access;
use gpu_sys::{DevicePtr, Stream};

use crate::buffer::Buffer;
use crate::error::{CaptureError, ErrorKind, Result};

impl Buffer {
    /// Queues setting every byte to `value`.
    pub fn fill(&mut self, value: u8) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        let fill = || unsafe { self.stream().fill(self.ptr(), self.len(), value) };
        self.queue(&[(self, Access::Write)], |_| Ok(fill()?))
    }

    /// Copies `src` to `offset`, and waits for the stream. It is refused during a capture.
    pub fn upload(&mut self, offset: usize, src: &[u8]) -> Result<()> {
        let dst = self.ptr_to(offset, src.len())?;
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        Ok(self.with_host(|| unsafe { self.stream().upload(dst, src) })??)
    }

    /// Fills `dst` from `offset` on, and waits for the stream. It is refused during a capture.
    pub fn download(&self, offset: usize, dst: &mut [u8]) -> Result<()> {
        let src = self.ptr_to(offset, dst.len())?;
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        Ok(self.with_host(|| unsafe { self.stream().download(src, dst) })??)
    }

    /// Queues a copy of all of `src` to the start of this buffer.
    ///
    /// If their streams differ, the copy follows the earlier work of both and precedes the later.
    pub fn copy_from(&mut self, src: &Buffer) -> Result<()> {
        if src.stream().device() != self.stream().device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        let (dst, stream, theirs) = (self.ptr_to(0, src.len())?, self.stream(), src.stream());
        let captures = &self.lease().captures;
        let is_either = |id: &_| [stream.id(), theirs.id()].contains(id);
        self.queue(&[(self, Access::Write), (src, Access::Read)], |capture| {
            let wait = |later: &Stream, earlier: &Stream| match capture {
                Some(capture) => captures.wait_in(capture, later, earlier),
                None => Ok(later.wait_stream(earlier)?),
            };
            // SAFETY: this stream follows the source's work, and its later work follows the copy.
            let copy = || Ok(unsafe { stream.copy(dst, src.ptr(), src.len()) }?);
            match (capture.map(|it| it.id()), theirs.capture_id()?) {
                // Each launch is ordered with the source's stream.
                (Some(own), other) if other != Some(own) => return copy(),
                (None, Some(_)) => return Err(CaptureError::Capturing.into()),
                _ if stream.id() == theirs.id() => return copy(),
                // A capture that began after the copy would swallow the wait for it.
                (None, None) if captures.routed_streams().iter().any(is_either) => {
                    return Err(CaptureError::Capturing.into());
                }
                _ => wait(stream, theirs).and_then(|()| copy())?,
            }
            if let Err(error) = wait(theirs, stream) {
                // Nothing else would keep the source from being rewritten under the copy. In a
                // capture this wait fails, and leaves no graph.
                stream.finish_unordered()?;
                tracing::warn!(%error, "waited on the host for a copy that could not be ordered");
            }
            Ok(())
        })
    }

    /// Runs a copy from or to the host, with no launch across streams coming between.
    pub(crate) fn with_host<R>(&self, copy: impl FnOnce() -> R) -> Result<R> {
        self.lease().check_not_forked()?;
        let Some(keep_alive) = self.existing_keep_alive() else { return Ok(copy()) };
        self.catch_up()?;
        Ok(keep_alive.with_host(copy))
    }

    /// Calls `work`, which queues these accesses on this buffer's stream and is told its capture.
    pub(crate) fn queue(
        &self,
        accesses: &[(&Buffer, Access)],
        work: impl FnOnce(Option<&gpu_sys::OpenCapture>) -> Result<()>,
    ) -> Result<()> {
        self.lease().check_not_forked()?;
        let (stream, submit_lock) = (self.stream(), &self.lease().captures.submit_lock);
        // Neither a launch that writes the source nor a capture may come between the steps.
        let is_across = |(buffer, _): &(&Buffer, _)| buffer.stream().id() != stream.id();
        let _submitting = match accesses.iter().any(is_across) {
            true => (None, Some(submit_lock.exclusive())),
            false => (Some(submit_lock.shared()), None),
        };
        let declare = |capture| {
            accesses
                .iter()
                .try_for_each(|&(buffer, access)| buffer.access_in(capture, stream.into(), access))
        };
        if let Some(capture) = &stream.capture()? {
            return declare(capture).and_then(|()| work(Some(capture)));
        }
        accesses.iter().try_for_each(|(buffer, _)| buffer.catch_up())?;
        work(None)?;
        accesses.iter().try_for_each(|(buffer, _)| buffer.keep_if_just_captured(stream))
    }

    fn ptr_to(&self, offset: usize, len: usize) -> Result<DevicePtr> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(self.ptr() + offset as u64),
            _ => Err(ErrorKind::OutOfBounds { offset, len, buffer_len: self.len() }.into()),
        }
    }
}
