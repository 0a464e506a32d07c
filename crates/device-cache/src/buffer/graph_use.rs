//! Using a buffer in a capture, and outside one after a graph has.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpu_sys::sync::Access;
use gpu_sys::{OpenCapture, Stream};

use super::{Buffer, Owner};
use crate::captures::{Accessor, KeepAlive, PoolBlock};
use crate::error::Result;

impl Buffer {
    /// Notes that `capture` uses the buffer, on `stream` if that can be named later.
    ///
    /// For the crate `graph-pool` alone.
    #[doc(hidden)]
    pub fn use_in(&self, capture: &OpenCapture, stream: Option<&Stream>) -> Result<()> {
        match self.block_born_in(capture) {
            _ if !self.has_memory() => {}
            Some(block) => block.open_use(stream),
            None => {
                let (keep_alive, extras) = (self.keep_alive(), self.extras());
                extras
                    .growth
                    .iter()
                    .for_each(|it| _ = it.captured_len.fetch_max(self.len(), Relaxed));
                extras.users.iter().for_each(|user| keep_alive.add_stream(&user.stream));
                let mut earlier = extras.past_uses.clone();
                earlier
                    .extend(self.pool_block().map(PoolBlock::not_yet_followed).unwrap_or_default());
                keep_alive.keep_for(capture, &earlier)?;
            }
        }
        Ok(())
    }

    /// Follows work on `stream` that was meant to run at once. Another thread may have begun a capture just
    /// before it, which the caller's hold of the submit lock keeps from ending.
    pub(crate) fn keep_if_just_captured(&self, stream: &Stream) -> Result<()> {
        match stream.device().has_open_capture().then(|| stream.capture()) {
            Some(Ok(Some(capture))) => self.use_in(&capture, Some(stream)),
            _ => Ok(()),
        }
    }

    /// The way back to its graph pool, if it is of one.
    pub(crate) fn pool_block(&self) -> Option<&dyn PoolBlock> {
        match &self.existing_extras()?.owner {
            Some(Owner::GraphPool(block)) => Some(&**block),
            _ => None,
        }
    }

    /// The buffer that only graphs keep by this, if its owner has dropped it.
    ///
    /// For the crate `graph-pool` alone.
    #[doc(hidden)]
    pub fn take_back(keep_alive: Arc<KeepAlive>) -> Option<Self> {
        let buffer = *keep_alive.take_dropped()?.downcast::<Self>().ok()?;
        buffer.extras().keep_alive.get_or_init(|| keep_alive);
        Some(buffer)
    }

    /// As `use_in`, and orders the capture's stream, which is `by`, after its conflicting accesses.
    pub(crate) fn access_in(
        &self,
        capture: &OpenCapture,
        by: Accessor,
        access: Access,
    ) -> Result<()> {
        self.use_in(capture, by.stream.as_ref())?;
        self.existing_keep_alive().map_or(Ok(()), |it| it.order_access(capture, by, access))
    }

    /// Prepares for work on the buffer outside any capture.
    pub(crate) fn catch_up(&self) -> Result<()> {
        self.pool_block().map_or(Ok(()), |block| block.catch_up(self.stream()))
    }

    pub(crate) fn block_born_in(&self, capture: &OpenCapture) -> Option<&dyn PoolBlock> {
        self.pool_block().filter(|block| block.born_in() == Some(capture.id()))
    }

    pub(crate) fn keep_alive(&self) -> &Arc<KeepAlive> {
        self.extras().keep_alive.get_or_init(|| {
            let new = KeepAlive::new(self.stream());
            if self.extras().owner.is_none() {
                self.lease().pool.add_keep_alive(Arc::<KeepAlive>::downgrade(&new));
            }
            new
        })
    }

    #[inline]
    pub(crate) fn existing_keep_alive(&self) -> Option<&Arc<KeepAlive>> {
        self.existing_extras()?.keep_alive.get()
    }
}
