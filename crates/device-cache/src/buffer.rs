//! An owned block of device memory.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::{DevicePtr, Stream};
use vramp_placement::Block;

use crate::holding::{General, Holding};
use crate::instance::Lease;
use crate::request::size_for;
use crate::timeline::Moment;
use crate::{ErrorKind, Instance, Result};

/// Device memory that returns to its cache when dropped. It never moves.
///
/// Work on the buffer's own stream may still be queued at the drop. Work on any other stream must
/// be declared with [`record_use`](Self::record_use). A drop, on any thread, never waits for the GPU.
pub struct Buffer {
    /// Kept alive by the shard for as long as it counts this buffer.
    lease: NonNull<Lease>,
    len: usize,
    holding: Holding,
}

// SAFETY: the pointer acts as a shared reference to a `Lease`, which is `Send` and `Sync`.
unsafe impl Send for Buffer where Lease: Send + Sync {}
// SAFETY: as above.
unsafe impl Sync for Buffer where Lease: Send + Sync {}

impl Buffer {
    /// # Safety
    /// The lease's shard must have counted this buffer, and hold this lease.
    #[inline(always)]
    pub(crate) unsafe fn new(lease: &Lease, len: usize, holding: Holding) -> Self {
        Self { lease: lease.into(), len, holding }
    }

    /// Its first address, or zero if it is empty.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        self.holding.ptr
    }

    /// The bytes asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether zero bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that it owns from its first address on. The strategy decides how it rounds.
    pub fn capacity(&self) -> usize {
        self.holding.general.as_ref().map_or(size_for(self.len), |general| general.capacity)
            as usize
    }

    /// The stream on which it was allocated.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.lease().stream
    }

    /// Declares that `other`'s stream uses the buffer too. After the drop, its memory is not reused
    /// ahead of the work that this stream has been given by then.
    ///
    /// This orders nothing before the drop. In particular the other stream must first
    /// [wait for](Instance::wait_for) the buffer's own, where the memory's last owner may be at work.
    pub fn record_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(general) = self.shared_with(other)?
            && !general.users.iter().any(|user| Arc::ptr_eq(user.timeline(), other.timeline()))
        {
            general.users.push(other.clone());
        }
        Ok(())
    }

    /// Declares that the work which `other`'s stream has been given so far is its last on the buffer.
    ///
    /// If the buffer's own stream then [waits for](Instance::wait_for) it, the memory is reusable
    /// right at the drop.
    pub fn record_last_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(general) = self.shared_with(other)? {
            general.past_uses.retain(|used| !Arc::ptr_eq(&used.timeline, other.timeline()));
            general.past_uses.push(Moment::now(other.timeline()));
            general.users.retain(|user| !Arc::ptr_eq(user.timeline(), other.timeline()));
        }
        Ok(())
    }

    /// Frees the buffer in the order of `instance`'s stream, which may have used it too.
    ///
    /// That stream waits on the GPU for all work on the buffer, and can reuse the memory at once,
    /// unless it is of another pool or the settings keep memory on its stream. The host does not
    /// wait. After an error the buffer is freed as by a drop.
    pub fn free_on(mut self, instance: &Instance) -> Result<()> {
        self.record_last_use(instance)?;
        // SAFETY: as in `lease`. The borrow ends before the shard stops counting this buffer.
        let (len, from, to) = (self.len, unsafe { self.lease.as_ref() }, instance.lease());
        let general = self.holding.generalise(len);
        for moment in general.other_uses().chain([Moment::now(&from.shard.timeline)]) {
            instance.wait_until(&moment)?;
        }
        let is_own_stream = Arc::ptr_eq(&from.shard, &to.shard);
        if is_own_stream || to.pool.can_move_from(&from.pool) {
            (general.users, general.past_uses) = Default::default();
            if !is_own_stream {
                let last_user = to.pool.move_buffer(general, len, &from.shard, &to.shard);
                self.lease = to.into();
                drop(last_user);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn lease(&self) -> &Lease {
        // SAFETY: the shard keeps the lease while it counts this buffer.
        unsafe { self.lease.as_ref() }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.holding.general.as_ref().is_some_and(|general| general.other_uses().next().is_some())
    }

    /// Where to record `other`'s use, unless that needs no record.
    fn shared_with(&mut self, other: &Instance) -> Result<Option<&mut General>> {
        if other.stream().device() != self.stream().device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        self.lease().check_not_forked()?;
        let needs_record = !self.is_empty() && other.stream().id() != self.stream().id();
        Ok(needs_record.then(|| self.holding.generalise(self.len)))
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the shard keeps the lease until `count_free`, after which neither is used.
        let lease = unsafe { self.lease.as_ref() };
        let Holding { ptr, block, .. } = self.holding;
        let last_user = match self.holding.general.take() {
            general if lease.origin.is_forked() => return std::mem::forget(general),
            None => lease.shard.free(Block { id: block, start: ptr }, self.len),
            Some(general) => lease.shard.free_general(general.wind_up(lease), self.len),
        };
        drop(last_user);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {:?})", self.len, self.ptr(), self.stream().id())
    }
}
