//! Getting freed memory back: from recorded streams, released pools and destroyed streams.

use gpu_sys::RawStream;

use crate::books::Block;
use crate::memory::Memory;
use crate::status::Result;
use crate::{Action, PoolId, events, pinned};

impl Memory {
    /// Holds a freed block until its recorded streams have finished with it.
    #[cold]
    pub fn defer_free(&self, block: Block) {
        let users = block.users().to_vec();
        self.pending.push(block, &users);
        self.recycle_finished();
    }

    /// Never waits. After a failure the blocks stay pending.
    pub fn recycle_finished(&self) {
        self.announcements.review(self.device());
        let _ = self.pending.poll(|block| self.recycle(block));
    }

    /// Waits for the `chosen` pending blocks as long as a trim would.
    pub fn outlast_pending(&self, chosen: impl Fn(&Block) -> bool) -> Result<()> {
        self.announcements.review(self.device());
        Ok(self
            .pending
            .outlast((self.device(), self.cache.max_wait()), chosen, |it| self.recycle(it))?)
    }

    /// The bytes of the pending blocks that `chosen` picks by their pool and stream.
    pub fn pending_bytes(&self, chosen: impl Fn(PoolId, RawStream) -> bool) -> usize {
        let bytes =
            |it: &Block| if chosen(it.pool(), it.stream) { it.buffer.capacity() } else { 0 };
        self.pending.map(bytes).into_iter().sum()
    }

    pub fn trim(&self) -> Result<()> {
        self.announcements.review(self.device());
        // The graph that is being captured may name any block that has been freed since it began.
        if self.device().has_open_capture() {
            return Ok(());
        }
        self.outlast_pending(|_| true)?;
        self.cache.trim()?;
        self.forget_empty_pools();
        self.unregistered.forget_idle();
        Ok(())
    }

    /// Makes the releases that were put off, such as those of what ended graphs kept. It waits for
    /// the device if there are any.
    pub fn release_deferred(&self) -> Result<()> {
        if !self.device().poll_deferred() {
            self.device().synchronize_timeout(self.cache.max_wait())?;
        }
        Ok(())
    }

    /// Follows the discovery that a stream has been destroyed.
    ///
    /// Only a wait for the whole device shows that such a stream's work is over, so its memory lies
    /// idle. Once that is more than the device has left, other libraries may run short, and the
    /// wait is made.
    pub fn collect_if_crowded(&self) -> Result<()> {
        pinned::all().try_for_each(|pinned| pinned.collect_if_crowded())?;
        let idle = self.cache.abandoned_bytes() + self.abandoned_pool_bytes();
        if idle + self.pending_bytes(|_, _| true) > self.cache.room_to_grow()? {
            self.outlast_pending(Block::has_unregistered_user)?;
            self.cache.trim_abandoned()?;
            self.collect_pools(|released| released.is_abandoned)?;
        }
        Ok(())
    }

    fn recycle(&self, block: Block) {
        self.books.with(|books| books.recycle(&block));
        events::tell(|| block.event(Action::Recycled, self.ordinal));
    }
}
