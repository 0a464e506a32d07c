//! Fills, copies and comparisons.

use crate::backend::Transfer;
use crate::error::require;
use crate::{DevicePtr, Result, StandInKernel, Stream};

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
    /// would read it after returning. For the same reason it is refused during a capture.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn upload(&self, dst: DevicePtr, src: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.upload_elements(dst, src) }
    }

    /// As [`upload`](Self::upload), for the bytes of any type.
    ///
    /// # Safety
    /// See [`Stream`]. On the simulator, `T` must have no padding.
    pub unsafe fn upload_elements<T>(&self, dst: DevicePtr, src: &[T]) -> Result<()> {
        let (src, len) = (src.as_ptr().cast(), size_of_val(src));
        check_range::<u8>(dst, len)?;
        // SAFETY: the host's bytes are borrowed for the call, and the rest is the caller's.
        unsafe { self.queue(len, Transfer::Upload { dst, src, len }) }
    }

    /// Copies to the host, and waits for the stream. It is refused during a capture.
    ///
    /// # Safety
    /// See [`Stream`].
    pub unsafe fn download(&self, src: DevicePtr, dst: &mut [u8]) -> Result<()> {
        // SAFETY: any bytes are valid here, and the rest is the caller's.
        unsafe { self.download_elements(src, dst) }
    }

    /// As [`download`](Self::download), for the bytes of any type.
    ///
    /// # Safety
    /// See [`Stream`]. The bytes must be valid for `T`.
    pub unsafe fn download_elements<T>(&self, src: DevicePtr, dst: &mut [T]) -> Result<()> {
        let (len, dst) = (size_of_val(dst), dst.as_mut_ptr().cast());
        check_range::<u8>(src, len)?;
        // SAFETY: the host's bytes are borrowed for the call, and the rest is the caller's.
        unsafe { self.queue(len, Transfer::Download { dst, src, len }) }
    }

    /// Queues a copy from [pinned memory](crate::PinnedMemory), which a capture can record.
    ///
    /// # Safety
    /// See [`Stream`]. The host's range must lie in one pinned memory. Until the copy has finished,
    /// it must stay pinned and nothing may write it.
    pub unsafe fn upload_pinned(&self, dst: DevicePtr, src: *const u8, len: usize) -> Result<()> {
        check_range::<u8>(dst.max(src.addr() as u64), len)?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(len, Transfer::UploadPinned { dst, src, len }) }
    }

    /// Queues a copy to [pinned memory](crate::PinnedMemory), which a capture can record.
    ///
    /// # Safety
    /// As for [`upload_pinned`](Self::upload_pinned), and nothing may read the host's range either.
    pub unsafe fn download_pinned(&self, src: DevicePtr, dst: *mut u8, len: usize) -> Result<()> {
        check_range::<u8>(src.max(dst.addr() as u64), len)?;
        // SAFETY: passed on to the caller.
        unsafe { self.queue(len, Transfer::DownloadPinned { dst, src, len }) }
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

    /// Queues a stand-in for a kernel. A real GPU refuses it.
    ///
    /// # Safety
    /// See [`Stream`]. A race harms nothing on the simulator, but what it writes must be valid for its later readers.
    pub unsafe fn launch_stand_in(&self, kernel: StandInKernel) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.queue(1, Transfer::StandIn(kernel)) }
    }

    /// # Safety
    /// See [`Stream`].
    unsafe fn queue(&self, count: usize, transfer: Transfer) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.device().check_ordered()?;
        if matches!(transfer, Transfer::Upload { .. } | Transfer::Download { .. }) {
            self.refuse_capture()?;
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
