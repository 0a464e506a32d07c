//! Fills, copies and comparisons.

use crate::backend::Transfer;
use crate::error::require;
use crate::{DevicePtr, Result, Stream};

impl Stream {
    /// Queues setting `len` bytes to `value`.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn fill(&self, dst: DevicePtr, len: usize, value: u8) -> Result<()> {
        check_range::<u8>(dst, len)?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(len, Transfer::FillBytes { dst, len, value }) }
    }

    /// Queues setting `words` aligned 32-bit words to `value`.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn fill_words(&self, dst: DevicePtr, words: usize, value: u32) -> Result<()> {
        check_range::<u32>(dst, words)?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(words, Transfer::FillWords { dst, words, value }) }
    }

    /// Queues a copy between two ranges that do not overlap.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn copy(&self, dst: DevicePtr, src: DevicePtr, len: usize) -> Result<()> {
        check_range::<u8>(dst.max(src), len)?;
        require(dst.abs_diff(src) >= len as u64, "the ranges of a copy overlap")?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(len, Transfer::Copy { dst, src, len }) }
    }

    /// Copies from the host, and waits for the stream: `src` might be pinned, and then the driver
    /// would read it after returning.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn upload(&self, dst: DevicePtr, src: &[u8]) -> Result<()> {
        check_range::<u8>(dst, src.len())?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(src.len(), Transfer::Upload { dst, src }) }
    }

    /// Copies to the host, and waits for the stream.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn download(&self, src: DevicePtr, dst: &mut [u8]) -> Result<()> {
        check_range::<u8>(src, dst.len())?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(dst.len(), Transfer::Download { dst, src }) }
    }

    /// Queues counting the 32-bit words that differ from `value`, and adding that to the `u64` at
    /// `counter`. This checks memory without a wait on the host, which would hide races.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn count_unequal_words(
        &self,
        src: DevicePtr,
        words: usize,
        value: u32,
        counter: DevicePtr,
    ) -> Result<()> {
        check_range::<u32>(src, words)?;
        check_range::<u64>(counter, 1)?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(words, Transfer::CountUnequal { src, words, value, counter }) }
    }

    /// # Safety
    /// See [`Stream`].
    unsafe fn queue(&self, count: usize, transfer: Transfer<'_>) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        // SAFETY: `self` keeps the stream alive, and the caller vouches for the memory.
        unsafe { self.device().backend()?.transfer(self.handle()?, transfer) }
    }
}

fn check_range<T>(start: DevicePtr, count: usize) -> Result<()> {
    let unit = size_of::<T>() as u64;
    require(start.is_multiple_of(unit), "the address is not aligned")?;
    let end = (count as u64).checked_mul(unit).and_then(|len| start.checked_add(len));
    require(end.is_some(), "the range passes the last address")
}
