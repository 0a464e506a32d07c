//! Using a buffer on other streams than its own.

use std::sync::Arc;

use gpu_sys::OpenCapture;

use crate::buffer::{Buffer, Extras};
use crate::error::{ErrorKind, Result};
use crate::events::Event;
use crate::instance::Instance;

impl Buffer {
    /// Declares that `other`'s stream uses the buffer too. After the drop, its memory is not reused
    /// ahead of the work that this stream has been given by then.
    ///
    /// This orders nothing before the drop. In particular the other stream must first
    /// [wait for](Instance::wait_for) the buffer's own, where the memory's last owner may be at work.
    ///
    /// If that stream is in an announced capture, the graph keeps the buffer alive.
    pub fn record_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(extras) = self.shared_with(other)?
            && !extras.users.iter().any(|user| Arc::ptr_eq(user.timeline(), other.timeline()))
        {
            extras.users.push(other.lease().clone());
            let (key, stream) = (extras.pieces.key, other.stream().id());
            self.lease().pool.events.emit(Event::Shared { key, stream });
        }
        if let Some(keep_alive) = self.existing_keep_alive() {
            keep_alive.add_stream(other.stream());
        }
        self.tell_capture_of(other).map(drop)
    }

    /// Declares that the work which `other`'s stream has been given so far is its last on the buffer.
    ///
    /// If the buffer's own stream then [waits for](Instance::wait_for) it, the memory is reusable
    /// right at the drop.
    pub fn record_last_use(&mut self, other: &Instance) -> Result<()> {
        self.record_last_eager_use(other)?;
        let (id, is_captured) = (other.stream().id(), self.tell_capture_of(other)?.is_some());
        if id == self.stream().id() {
            return Ok(());
        }
        if let Some(keep_alive) = self.existing_keep_alive() {
            keep_alive.remove_stream(id, &[other.lease().now()]);
        }
        if let Some(block) = self.pool_block().filter(|_| is_captured) {
            block.close_uses(&|user| user.id() == id);
        }
        Ok(())
    }

    /// Frees the buffer in the order of `instance`'s stream, which may have used it too.
    ///
    /// That stream waits on the GPU for all work on the buffer, and can reuse the memory at once,
    /// unless it is of another pool or the settings keep memory on its stream. The host does not
    /// wait. After an error the buffer is freed as by a drop.
    ///
    /// With [`hidden_waits`](crate::Config::hidden_waits), the stream waits for the whole device.
    pub fn free_on(mut self, instance: &Instance) -> Result<()> {
        self.record_last_use(instance)?;
        if let Some(capture) = instance.announced_capture()? {
            return self.hand_over_in(&capture, instance);
        }
        self.all_uses().try_for_each(|point| instance.wait_until(&point))?;
        self.pass_to(instance);
        Ok(())
    }

    /// As [`free_on`](Self::free_on), with no wait on the GPU. For the crate `vramp-stand-in` alone.
    ///
    /// # Safety
    /// That stream must follow all work on the buffer already, as `cuMemFreeAsync` demands.
    #[doc(hidden)]
    pub unsafe fn free_behind(mut self, instance: &Instance) -> Result<()> {
        self.record_last_eager_use(instance)?;
        self.pass_to(instance);
        Ok(())
    }

    /// Lets a stream that follows all work on the buffer reuse its memory right at the drop, if it may.
    fn pass_to(&mut self, instance: &Instance) {
        let (from, to) = (self.lease(), instance.lease());
        let is_own_stream = Arc::ptr_eq(&from.shard, &to.shard);
        let can_move = self.extras().owner.is_none()
            && self.growth().is_none()
            && to.pool.can_move_from(&from.pool);
        if self.existing_keep_alive().is_none() && (is_own_stream || can_move) {
            let extras = self.extras_mut();
            (extras.users, extras.past_uses) = Default::default();
            if !is_own_stream {
                // SAFETY: the shard holds the lease of a live instance.
                unsafe { self.move_to(to) };
            }
        }
    }

    /// As `record_last_use`, for work outside any capture.
    pub(crate) fn record_last_eager_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(extras) = self.shared_with(other)? {
            other.lease().now().merge_into(&mut extras.past_uses);
            extras.users.retain(|user| !Arc::ptr_eq(user.timeline(), other.timeline()));
            let (key, stream) = (extras.pieces.key, other.stream().id());
            self.lease().pool.events.emit(Event::LastUsed { key, stream });
        }
        Ok(())
    }

    /// As `free_on` for a stream of a capture, after its use is declared.
    fn hand_over_in(&self, capture: &OpenCapture, to: &Instance) -> Result<()> {
        // The graph keeps any other buffer, so its memory is not reused.
        let Some(block) = self.block_born_in(capture) else { return Ok(()) };
        let users = block.close_uses(&|user| user.id() != to.stream().id());
        users.iter().try_for_each(|user| self.lease().captures.wait_in(capture, to.stream(), user))
    }

    /// Tells any capture on that stream that `other` uses the buffer.
    fn tell_capture_of(&self, other: &Instance) -> Result<Option<OpenCapture>> {
        let capture = other.announced_capture()?;
        capture.iter().try_for_each(|capture| self.use_in(capture, Some(other.stream())))?;
        Ok(capture)
    }

    /// Where to record `other`'s use, unless that needs no record.
    fn shared_with(&mut self, other: &Instance) -> Result<Option<&mut Extras>> {
        if other.stream().device() != self.stream().device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        self.lease().check_not_forked()?;
        let needs_record = self.has_memory() && other.stream().id() != self.stream().id();
        Ok(needs_record.then(|| self.extras_mut()))
    }
}
