//! Safe fills and copies. All of them are queued on the buffer's own stream.
//!
//! They are refused during a capture, since the graph would not keep the buffer alive.

use gpu_sys::DevicePtr;

use crate::{Buffer, ErrorKind, Result};

impl Buffer {
    /// Queues setting every byte to `value`.
    pub fn fill(&mut self, value: u8) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.stream().refuse_capture()?;
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        Ok(unsafe { self.stream().fill(self.ptr(), self.len(), value) }?)
    }

    /// Copies `src` to `offset`, and waits for the stream.
    pub fn upload(&mut self, offset: usize, src: &[u8]) -> Result<()> {
        let dst = self.ptr_to(offset, src.len())?;
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        Ok(unsafe { self.stream().upload(dst, src) }?)
    }

    /// Fills `dst` from `offset` on, and waits for the stream.
    pub fn download(&self, offset: usize, dst: &mut [u8]) -> Result<()> {
        let src = self.ptr_to(offset, dst.len())?;
        // SAFETY: the buffer owns these bytes in the order of its own stream.
        Ok(unsafe { self.stream().download(src, dst) }?)
    }

    /// Queues a copy of all of `src` to the start of this buffer.
    ///
    /// If their streams differ, the copy follows the earlier work of both and precedes the later.
    pub fn copy_from(&mut self, src: &Buffer) -> Result<()> {
        if src.stream().device() != self.stream().device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        let (dst, stream) = (self.ptr_to(0, src.len())?, self.stream());
        stream.refuse_capture().and(src.stream().refuse_capture())?;
        stream.wait_stream(src.stream())?;
        // SAFETY: this stream has waited for the source's, which in turn waits for the copy below.
        unsafe { stream.copy(dst, src.ptr(), src.len()) }?;
        if let Err(error) = src.stream().wait_stream(stream) {
            // Nothing else would keep the source from being rewritten under the copy.
            stream.synchronize().or_else(|_| stream.device().synchronize())?;
            tracing::warn!(%error, "waited on the host for a copy that could not be ordered");
        }
        Ok(())
    }

    fn ptr_to(&self, offset: usize, len: usize) -> Result<DevicePtr> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(self.ptr() + offset as u64),
            _ => Err(ErrorKind::OutOfBounds { offset, len, buffer_len: self.len() }.into()),
        }
    }
}
