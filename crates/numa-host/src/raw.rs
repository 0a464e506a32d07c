//! Bare pointers, for foreign code.

use std::sync::Arc;

use gpu_sys::Stream;
use gpu_sys::sync::{SyncPoint, Timeline};

use crate::buffer::OwnedBlock;
use crate::cache::RawBlock;
use crate::error::check_not_forked;
use crate::pool::MayBlock;
use crate::{ErrorKind, PinnedCache, Result};

impl PinnedCache {
    /// Allocates `len` bytes, as [`alloc`](Self::alloc) does. Zero bytes give null.
    ///
    /// The block lives until [`raw_delete`](Self::raw_delete), or until the cache's last clone is dropped.
    #[track_caller]
    pub fn raw_alloc(&self, len: usize) -> Result<*mut u8> {
        let owned = OwnedBlock::alloc(self.pool(), len, MayBlock::Yes)?;
        if len == 0 {
            return Ok(std::ptr::null_mut());
        }
        let ptr = owned.as_ptr();
        let block = RawBlock { owned, timelines: Vec::new() };
        self.raw_blocks().get_or_init(Default::default).insert(ptr.addr() as u64, block);
        Ok(ptr)
    }

    /// Frees a block, as dropping a buffer would. Null does nothing.
    ///
    /// Any pointer but the base of a live block is an error, and changes nothing.
    pub fn raw_delete(&self, ptr: *const u8) -> Result<()> {
        if ptr.is_null() || self.pool().origin.is_forked() {
            return Ok(());
        }
        let block = self.raw_blocks().get().and_then(|table| table.remove(ptr.addr() as u64));
        let RawBlock { owned, timelines } = block.ok_or(ErrorKind::UnknownPointer(ptr.addr()))?;
        for timeline in &timelines {
            owned.usage_in(self.pool()).delay_reuse(SyncPoint::marked_now(timeline));
        }
        Ok(())
    }

    /// The live raw block that `ptr` points into.
    pub fn raw_block(&self, ptr: *const u8) -> Result<*mut [u8]> {
        self.with_raw_block(ptr, |RawBlock { owned, .. }| {
            Ok(std::ptr::slice_from_raw_parts_mut(owned.as_ptr(), owned.len()))
        })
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
            it.owned.usage_on(stream)?.map_or(Ok(()), |usage| usage.declare(stream))
        })
    }

    /// As [`raw_record_use`](Self::raw_record_use), for a stream that is known only by a timeline of
    /// `Scope::UnnamedStream`. A trim or a shortage waits for it, if need be for the whole device.
    ///
    /// For the other vramp crates alone. It may change with any version.
    #[doc(hidden)]
    pub fn raw_record_timeline(&self, ptr: *const u8, timeline: &Arc<Timeline>) -> Result<()> {
        if ptr.is_null() {
            return Ok(());
        }
        self.with_raw_block(ptr, |block| {
            if !timeline.device().shares_driver_with(self.device()) {
                return Err(ErrorKind::WrongDriver.into());
            }
            if !block.timelines.iter().any(|known| Arc::ptr_eq(known, timeline)) {
                block.timelines.push(timeline.clone());
            }
            Ok(())
        })
    }

    /// Waits for the freed blocks of unnamed streams if they exceed 1 GiB. Those of a destroyed stream
    /// would otherwise pile up, since the host has no shortage that would end that.
    ///
    /// For the other vramp crates alone. It may change with any version.
    #[doc(hidden)]
    pub fn wait_if_crowded(&self) -> Result<()> {
        check_not_forked(self.pool().origin).and_then(|()| self.pool().wait_if_crowded())
    }

    fn with_raw_block<T>(
        &self,
        ptr: *const u8,
        body: impl FnOnce(&mut RawBlock) -> Result<T>,
    ) -> Result<T> {
        check_not_forked(self.pool().origin)?;
        let table = self.raw_blocks().get();
        let found = table.and_then(|it| it.around(ptr.addr() as u64, |it| it.owned.len(), body));
        found.ok_or(ErrorKind::UnknownPointer(ptr.addr()))?
    }
}
