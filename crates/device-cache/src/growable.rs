//! Buffers that grow and shrink in place.

use std::sync::atomic::Ordering::Relaxed;

use crate::buffer::{Buffer, Extras};
use crate::error::{ErrorKind, Result};
use crate::instance::Instance;
use crate::placement::Pieces;
use crate::request::{ALIGNMENT, MayBlock, shape_of};

impl Instance {
    /// An empty buffer that can be [resized](Buffer::resize) to at most `max_len` bytes, and never moves.
    ///
    /// It reserves addresses and no memory, so `max_len` may exceed the device. It needs the strategy `paged`.
    pub fn alloc_growable(&self, max_len: usize) -> Result<Buffer> {
        let lease = self.lease();
        lease.check_not_forked()?;
        shape_of(max_len, ALIGNMENT)?;
        let growth = lease.pool.reserve_growable(&lease.shard, max_len)?;
        let pieces = Pieces::uncounted(growth.addresses.start, 0);
        let extras = Box::new(Extras { growth: Some(growth), ..Extras::new(pieces, None) });
        lease.shard.state.with(|state| lease.shard.count_live(state, 0, 0));
        // SAFETY: the shard has just counted it.
        Ok(unsafe { Buffer::new(lease, 0, extras.into()) })
    }
}

impl Buffer {
    /// The most bytes that it can be resized to, if it is [growable](Instance::alloc_growable).
    pub fn max_len(&self) -> Option<usize> {
        self.growth().map(|growth| growth.max_len)
    }

    /// Changes the length of a [growable](Instance::alloc_growable) buffer. Its address and the bytes that it keeps
    /// stay, so graphs that use it stay valid. New bytes have unspecified contents, and are for work that is queued
    /// on its stream from now on.
    ///
    /// Growing is short of memory as [`alloc`](Instance::alloc) is, but never spills. Shrinking waits for nothing:
    /// the pages stay mapped for the next growth, until a trim or a shortage. It cannot go below the length that a
    /// live graph has captured it with. Both are refused while its stream is captured, and an error changes nothing.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let growth =
            self.growth().cloned().ok_or(ErrorKind::Unsupported("the buffer is not growable"))?;
        if len > growth.max_len {
            return Err(
                ErrorKind::OutOfBounds { offset: 0, len, buffer_len: growth.max_len }.into()
            );
        }
        let stream = self.stream().clone();
        let request = self.lease().pool.request(&stream, len, ALIGNMENT, MayBlock::Yes)?;
        if stream.device().has_open_capture() {
            stream.refuse_capture()?;
        }
        if len == self.len() {
            return Ok(());
        }
        if len < self.len() {
            if len < growth.captured_len.load(Relaxed) {
                // A dropped graph keeps it until its last launch is seen to have finished.
                stream.device().poll_deferred();
                if self.is_kept_by_graph() {
                    return Err(ErrorKind::KeptByGraph(growth.captured_len.load(Relaxed)).into());
                }
                growth.captured_len.store(0, Relaxed);
            }
            self.extras().other_uses().try_for_each(|point| self.lease().wait_until(&point))?;
        }
        // SAFETY: both conditions have just been seen to.
        unsafe { self.resize_block(&growth, &request) }?;
        growth.len.store(len, Relaxed);
        Ok(())
    }
}
