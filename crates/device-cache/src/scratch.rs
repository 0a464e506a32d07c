//! A stream's reusable working memory.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use crate::buffer::Buffer;
use crate::error::{ErrorKind, Result};
use crate::instance::Instance;
use crate::request::ALIGNMENT;
use crate::shard::ScratchOwner;
use crate::typed::TypedBuffer;

/// An instance's scratch buffer, on loan. It goes back to the instance when dropped.
#[derive(Debug)]
pub struct Scratch<'a> {
    instance: &'a Instance,
    /// `None` only during the drop.
    buffer: Option<Buffer>,
}

/// The same as an array of `T`.
#[derive(Debug)]
pub struct TypedScratch<'a, T> {
    /// It gets its buffer back at the drop.
    loan: Scratch<'a>,
    typed: Option<TypedBuffer<T>>,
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
            None => {
                self.lease().pool.has_had_scratch.store(true, Relaxed);
                self.alloc(len)?
            }
        };
        Ok(Scratch { instance: self, buffer: Some(buffer) })
    }

    /// The same memory, as `len` elements of plain data.
    #[track_caller]
    pub fn scratch_of<T: Pod>(&self, len: usize) -> Result<TypedScratch<'_, T>> {
        if align_of::<T>() > ALIGNMENT {
            return Err(ErrorKind::Unsupported(
                "the type is aligned more strictly than scratch is",
            )
            .into());
        }
        let mut loan = self.scratch(len.saturating_mul(size_of::<T>()))?;
        // SAFETY: it is at least as long, and aligned, and any bytes are a `T`.
        let typed = loan.buffer.take().map(|buffer| unsafe { TypedBuffer::new(buffer, len) });
        Ok(TypedScratch { loan, typed })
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
                && buffer.growth().is_none()
        };
        let Some(buffer) = self.buffer.take().filter(can_keep) else { return };
        let mut kept = self.instance.0.scratch.lock();
        if kept.as_ref().is_none_or(|kept| kept.len() < buffer.len()) {
            *kept = Some(buffer);
        }
    }
}

impl<T> Deref for TypedScratch<'_, T> {
    type Target = TypedBuffer<T>;

    fn deref(&self) -> &TypedBuffer<T> {
        self.typed.as_ref().expect("it is there until the drop")
    }
}

impl<T> DerefMut for TypedScratch<'_, T> {
    fn deref_mut(&mut self) -> &mut TypedBuffer<T> {
        self.typed.as_mut().expect("it is there until the drop")
    }
}

impl<T> Drop for TypedScratch<'_, T> {
    fn drop(&mut self) {
        // That declares any other stream that has touched it, so that it is freed and not kept.
        self.loan.buffer = self.typed.take().map(|typed| typed.tracked.into_buffer());
    }
}
