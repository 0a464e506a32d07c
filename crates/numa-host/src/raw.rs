//! Bare pointers, for foreign code.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpu_sys::Stream;

use crate::buffer::Lease;
use crate::error::check_not_forked;
use crate::pool::Patience;
use crate::{ErrorKind, PinnedCache, Result, lock};

/// By address.
pub(crate) type RawBlocks = Mutex<BTreeMap<usize, Lease>>;

impl PinnedCache {
    /// Allocates `len` bytes, as [`alloc`](Self::alloc) does. Zero bytes give null.
    ///
    /// The block lives until [`raw_delete`](Self::raw_delete), or until the cache's last clone is dropped.
    #[track_caller]
    pub fn raw_alloc(&self, len: usize) -> Result<*mut u8> {
        let lease = Lease::alloc(self.pool(), len, Patience::Wait)?;
        if len == 0 {
            return Ok(std::ptr::null_mut());
        }
        let ptr = lease.as_ptr();
        lock(self.raw_blocks()).insert(ptr.addr(), lease);
        Ok(ptr)
    }

    /// Frees a block, as dropping a buffer would. Null does nothing.
    ///
    /// Any pointer but the base of a live block is an error, and changes nothing.
    pub fn raw_delete(&self, ptr: *const u8) -> Result<()> {
        if ptr.is_null() || self.pool().origin.is_forked() {
            return Ok(());
        }
        let lease = lock(self.raw_blocks()).remove(&ptr.addr());
        lease.map(drop).ok_or_else(|| ErrorKind::UnknownPointer(ptr.addr()).into())
    }

    /// The live raw block that `ptr` points into.
    pub fn raw_block(&self, ptr: *const u8) -> Result<*mut [u8]> {
        self.with_raw_block(ptr, |it| Ok(std::ptr::slice_from_raw_parts_mut(it.as_ptr(), it.len())))
    }

    /// Keeps the whole raw block that `ptr` points into from being reused before the work that
    /// `stream` has been given by the time of the free. During a capture, the graph keeps it.
    ///
    /// The block holds a clone of the stream until it is freed. Null does nothing.
    pub fn raw_record_use(&self, ptr: *const u8, stream: &Stream) -> Result<()> {
        if ptr.is_null() {
            return Ok(());
        }
        self.with_raw_block(ptr, |it| {
            it.usage_on(stream)?.map_or(Ok(()), |usage| usage.declare(stream))
        })
    }

    fn with_raw_block<T>(
        &self,
        ptr: *const u8,
        body: impl FnOnce(&Lease) -> Result<T>,
    ) -> Result<T> {
        check_not_forked(self.pool().origin)?;
        match lock(self.raw_blocks()).range(..=ptr.addr()).next_back() {
            Some((&base, lease)) if ptr.addr() - base < lease.len() => body(lease),
            _ => Err(ErrorKind::UnknownPointer(ptr.addr()).into()),
        }
    }
}
