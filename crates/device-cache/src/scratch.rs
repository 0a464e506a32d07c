//! A stream's reusable working memory.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::instance::Instance;
use crate::shard::ScratchOwner;

/// An instance's scratch buffer, on loan. It goes back to the instance when dropped.
#[derive(Debug)]
pub struct Scratch<'a> {
    instance: &'a Instance,
    /// `None` only during the drop.
    buffer: Option<Buffer>,
}

impl Instance {
    /// Working memory of at least `len` bytes, with unspecified contents.
    ///
    /// The instance keeps the longest one, so its address stays the same until a longer one is
    /// needed or memory runs short. While one is on loan, a second request gets another. So
    /// does each request during a capture, whose graph needs memory that stays its own.
    #[track_caller]
    pub fn scratch(&self, len: usize) -> Result<Scratch<'_>> {
        self.lease().check_not_forked()?;
        let is_captured = self.announced_capture()?.is_some();
        let kept = if is_captured { None } else { self.0.scratch.lock().take() };
        let buffer = match kept.filter(|buffer| buffer.len() >= len) {
            Some(buffer) => buffer,
            None => self.alloc(len)?,
        };
        Ok(Scratch { instance: self, buffer: Some(buffer) })
    }

    /// Frees the scratch that it keeps.
    pub fn release_scratch(&self) {
        if self.lease().check_not_forked().is_ok() {
            self.0.release_scratch();
        }
    }
}

impl Deref for Scratch<'_> {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        self.buffer.as_ref().expect("it is there until the drop")
    }
}

impl DerefMut for Scratch<'_> {
    fn deref_mut(&mut self) -> &mut Buffer {
        self.buffer.as_mut().expect("it is there until the drop")
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // The borrower may have swapped in another stream's buffer, or shared this one.
        let can_keep = |buffer: &Buffer| {
            let lease = buffer.lease();
            Arc::ptr_eq(&lease.shard, &self.instance.lease().shard)
                && !lease.origin.is_forked()
                && !buffer.is_shared()
        };
        let Some(buffer) = self.buffer.take().filter(can_keep) else { return };
        let mut kept = self.instance.0.scratch.lock();
        if kept.as_ref().is_none_or(|kept| kept.len() < buffer.len()) {
            *kept = Some(buffer);
        }
    }
}
