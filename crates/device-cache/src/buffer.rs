//! An owned block of device memory.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::{DevicePtr, OpenCapture, Stream};
use vramp_placement::Block;

use crate::holding::{General, Holding};
use crate::instance::Lease;
use crate::record::Event;
use crate::request::size_for;
use crate::timeline::Moment;
use crate::tracking::{CallSite, Ticket};
use crate::{ErrorKind, Instance, Result};

/// Device memory that returns to its cache when dropped. It never moves.
///
/// Work on the buffer's own stream may still be queued at the drop. Work on any other stream must
/// be declared with [`record_use`](Self::record_use). A drop, on any thread, never waits for the GPU.
pub struct Buffer {
    /// Kept alive by the shard for as long as it counts this buffer.
    lease: NonNull<Lease>,
    len: usize,
    /// The drop empties it. Drop glue of its own would keep a hit's buffer out of registers.
    holding: ManuallyDrop<Holding>,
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
        Self { lease: lease.into(), len, holding: ManuallyDrop::new(holding) }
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
    #[inline]
    pub fn capacity(&self) -> usize {
        self.existing_general().map_or(size_for(self.len), |general| general.capacity) as usize
    }

    /// The stream on which it was allocated.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.lease().stream
    }

    /// Whether a graph keeps it, and so may write it at each launch. A dropped graph does until its
    /// last launch is seen to have finished.
    pub fn is_kept_by_graph(&self) -> bool {
        self.existing_tie().is_some_and(|tie| Arc::strong_count(tie) > 1)
    }

    /// Declares that `other`'s stream uses the buffer too. After the drop, its memory is not reused
    /// ahead of the work that this stream has been given by then.
    ///
    /// This orders nothing before the drop. In particular the other stream must first
    /// [wait for](Instance::wait_for) the buffer's own, where the memory's last owner may be at work.
    ///
    /// If that stream is in an announced capture, the graph keeps the buffer alive.
    pub fn record_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(general) = self.shared_with(other)?
            && !general.users.iter().any(|user| Arc::ptr_eq(user.timeline(), other.timeline()))
        {
            general.users.push(other.clone());
            let (key, stream) = (general.key, other.stream().id());
            self.lease().pool.note(|_| Event::Share { key, stream });
        }
        self.existing_tie().into_iter().for_each(|tie| tie.add_stream(other.stream()));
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
        if let Some(tie) = self.existing_tie() {
            tie.remove_stream(id, &[Moment::now(other.timeline())]);
        }
        if let Some(block) = self.private().filter(|_| is_captured) {
            block.close_uses(|user| user.id() == id);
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
        // SAFETY: as in `lease`. The borrow ends before the shard stops counting this buffer.
        let (len, from, to) = (self.len, unsafe { self.lease.as_ref() }, instance.lease());
        self.all_uses().try_for_each(|moment| instance.wait_until(&moment))?;
        let general = self.holding.generalise(len);
        let is_own_stream = Arc::ptr_eq(&from.shard, &to.shard);
        if general.tie.get().is_none()
            && (is_own_stream || general.is_counted() && to.pool.can_move_from(&from.pool))
        {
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

    /// As `record_last_use`, for work outside any capture.
    pub(crate) fn record_last_eager_use(&mut self, other: &Instance) -> Result<()> {
        if let Some(general) = self.shared_with(other)? {
            general.past_uses.retain(|used| {
                !Arc::ptr_eq(&used.timeline, other.timeline())
                    && used.timeline.finished() < used.stamp
            });
            general.past_uses.push(Moment::now(other.timeline()));
            general.users.retain(|user| !Arc::ptr_eq(user.timeline(), other.timeline()));
            let (key, stream) = (general.key, other.stream().id());
            self.lease().pool.note(|_| Event::Use { key, stream });
        }
        Ok(())
    }

    pub(crate) fn general(&self) -> &General {
        self.holding.as_general(self.len)
    }

    #[inline]
    pub(crate) fn existing_general(&self) -> Option<&General> {
        self.holding.general.get()
    }

    /// The work of all streams that may have used it so far.
    pub(crate) fn all_uses(&self) -> impl Iterator<Item = Moment> {
        self.general().other_uses().chain([Moment::now(&self.lease().shard.timeline)])
    }

    /// Whether a graph or another stream may use it.
    pub(crate) fn is_shared(&self) -> bool {
        self.existing_tie().is_some()
            || self.existing_general().is_some_and(|general| general.other_uses().next().is_some())
    }

    /// Counts it under its call site, if the cache tracks.
    pub(crate) fn track(&mut self, site: Option<Arc<CallSite>>) {
        if let Some(site) = site {
            self.holding.generalise(self.len).ticket = Some(Ticket::new(site, self.len));
        }
    }

    /// Its memory, still counted by its shard.
    pub(crate) fn into_holding(self) -> Holding {
        // SAFETY: the buffer is neither used again nor dropped.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).holding) }
    }

    /// Tells any capture on that stream that `other` uses the buffer.
    fn tell_capture_of(&self, other: &Instance) -> Result<Option<OpenCapture>> {
        let (stream, capture) = (other.stream(), other.announced_capture()?);
        capture.iter().try_for_each(|capture| self.use_in(capture, stream, Some(stream)))?;
        Ok(capture)
    }

    /// # Safety
    /// The lease's shard must count the buffer. The lease may be gone afterwards.
    #[inline(never)]
    unsafe fn free(lease: NonNull<Lease>, len: usize, block: Block, general: Option<Box<General>>) {
        // SAFETY: the shard keeps the lease until `count_free`, after which neither is used.
        let Lease { shard, origin, .. } = unsafe { lease.as_ref() };
        let last_user = match general {
            general if origin.is_forked() => return std::mem::forget(general),
            None => shard.free(block, len),
            // SAFETY: passed on to the caller.
            Some(general) => unsafe { Self::free_general(lease, len, general) },
        };
        drop(last_user);
    }

    /// Frees any buffer but a plain one. The result is that of `Shard::count_free`.
    ///
    /// # Safety
    /// As for `free`.
    #[inline(never)]
    unsafe fn free_general(
        lease: NonNull<Lease>,
        len: usize,
        mut general: Box<General>,
    ) -> Option<Arc<Lease>> {
        if let Some(tie) = general.tie.take() {
            tie.receive(Self { lease, len, holding: ManuallyDrop::new(general.into()) });
            return None;
        }
        // SAFETY: the shard keeps the lease until `count_free`, after which neither is used.
        let lease = unsafe { lease.as_ref() };
        let counted = if general.is_counted() { len } else { 0 };
        lease.shard.free_general(general.wind_up(lease), general.key, counted)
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
    /// Passes the fields on by value. If the buffer's address left the caller, each move of it would
    /// go through memory, which costs a third of a hit.
    #[inline(always)]
    fn drop(&mut self) {
        let block = Block { id: self.holding.block, start: self.holding.ptr };
        // SAFETY: the shard counts this buffer, which is not used again.
        unsafe { Self::free(self.lease, self.len, block, self.holding.general.take()) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {:?})", self.len, self.ptr(), self.stream().id())
    }
}
