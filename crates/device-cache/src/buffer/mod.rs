//! An owned block of device memory.

mod allocation;
mod extras;
mod fence;
mod graph_use;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::lock::CurrentThread;
use gpu_sys::sync::SyncPoint;
use gpu_sys::{DevicePtr, Stream};
use vramp_placement::{Block, size_for};

use crate::error::Result;
use crate::lease::Lease;
use crate::placement::Pieces;
use crate::pool::Growth;
use crate::request::BlockRequest;
use crate::shard::AnyLease;
use crate::tracking::{CallSite, SiteCount};
pub(crate) use allocation::Allocation;
pub use extras::POISON;
pub(crate) use extras::{Extras, Owner};
pub use fence::Fence;

/// Device memory that returns to its cache when dropped. It never moves.
///
/// Work on the buffer's own stream may still be queued at the drop. Work on any other stream must
/// be declared with [`record_use`](Self::record_use). A drop, on any thread, never waits for the GPU.
pub struct Buffer {
    /// Kept alive by the shard for as long as it counts this buffer.
    lease: NonNull<Lease>,
    len: usize,
    /// The drop empties it. Drop glue of its own would keep a hit's buffer out of registers.
    allocation: ManuallyDrop<Allocation>,
}

// SAFETY: the pointer acts as a shared reference to a `Lease`, which is `Send` and `Sync`.
unsafe impl Send for Buffer where Lease: Send + Sync {}
// SAFETY: as above.
unsafe impl Sync for Buffer where Lease: Send + Sync {}

impl Buffer {
    /// # Safety
    /// The lease's shard must have counted this buffer, and hold this lease.
    #[inline(always)]
    pub(crate) unsafe fn new(lease: &Lease, len: usize, allocation: Allocation) -> Self {
        Self { lease: lease.into(), len, allocation: ManuallyDrop::new(allocation) }
    }

    /// A buffer over memory of `owner`. It keeps the stream and the cache alive as any buffer does.
    ///
    /// # Safety
    /// The lease's shard must hold this lease.
    pub(crate) unsafe fn uncounted(
        lease: &Lease,
        len: usize,
        pieces: Pieces,
        owner: Owner,
    ) -> Self {
        lease.shard.state.with(|state| lease.shard.count_live(state, 0, 0));
        // SAFETY: the shard has just counted it.
        unsafe { Self::new(lease, len, Box::new(Extras::new(pieces, Some(owner))).into()) }
    }

    /// Its first address, or zero if it is empty and cannot grow.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        self.allocation.ptr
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
        self.existing_extras().map_or(size_for(self.len), |extras| extras.pieces.capacity) as usize
    }

    /// How many of those were [spilled](crate::Config::spill) when it was allocated. It is zero for a
    /// buffer of a graph pool. A [snapshot](crate::DeviceCache::snapshot) says where any buffer is now.
    pub fn spilled_at_birth(&self) -> usize {
        self.existing_extras().map_or(0, |extras| extras.pieces.spilled_bytes as usize)
    }

    /// The stream on which it was allocated.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.lease().stream
    }

    /// Whether a graph keeps it, and so may write it at each launch. A dropped graph does until its
    /// last launch is seen to have finished.
    pub fn is_kept_by_graph(&self) -> bool {
        self.existing_keep_alive().is_some_and(|keep_alive| Arc::strong_count(keep_alive) > 1)
    }

    /// The work queued so far on its own stream, and on those that are declared to use it.
    pub fn fence(&self) -> Result<Fence> {
        self.lease().check_not_forked()?;
        Ok(Fence::new(self.all_uses()))
    }

    /// The work of all streams that may have used it so far.
    pub(crate) fn all_uses(&self) -> impl Iterator<Item = SyncPoint> {
        self.extras().other_uses().chain([self.lease().now()])
    }

    #[inline(always)]
    pub(crate) fn lease(&self) -> &Lease {
        // SAFETY: the shard keeps the lease while it counts this buffer.
        unsafe { self.lease.as_ref() }
    }

    /// Makes it a buffer of the stream of `to`, which follows all work on it and is of the same pool.
    ///
    /// # Safety
    /// That lease's shard must hold it.
    pub(crate) unsafe fn move_to(&mut self, to: &Lease) {
        let (len, from) = (self.len, self.lease().shard.clone());
        let last_user = to.pool.move_buffer(&mut self.extras_mut().pieces, len, &from, &to.shard);
        self.lease = to.into();
        drop(last_user);
    }

    pub(crate) fn extras(&self) -> &Extras {
        self.allocation.extras(self.len)
    }

    pub(crate) fn extras_mut(&mut self) -> &mut Extras {
        self.allocation.extras_mut(self.len)
    }

    #[inline]
    pub(crate) fn existing_extras(&self) -> Option<&Extras> {
        self.allocation.extras.get()
    }

    /// Whether it has bytes, or may get some.
    pub(crate) fn has_memory(&self) -> bool {
        !self.is_empty() || self.growth().is_some()
    }

    pub(crate) fn growth(&self) -> Option<&Arc<Growth>> {
        self.existing_extras()?.growth.as_ref()
    }

    /// Has the pool resize its block.
    ///
    /// # Safety
    /// Its stream must follow all work on the bytes that it gives up, and no graph may name them.
    pub(crate) unsafe fn resize_block(
        &mut self,
        growth: &Growth,
        request: &BlockRequest<'_>,
    ) -> Result<()> {
        // SAFETY: as in `lease`.
        let (Lease { pool, shard, .. }, len) = (unsafe { self.lease.as_ref() }, self.len);
        pool.resize((shard, growth), (&mut self.extras_mut().pieces, len), request)?;
        (self.len, self.extras_mut().site_count) = (request.len, None);
        self.track(request.site.as_ref());
        Ok(())
    }

    /// Whether a graph or another stream may use it.
    pub(crate) fn is_shared(&self) -> bool {
        self.existing_keep_alive().is_some()
            || self.existing_extras().is_some_and(|extras| extras.other_uses().next().is_some())
    }

    /// Counts it under its call site, if the cache tracks.
    pub(crate) fn track(&mut self, site: Option<&Arc<CallSite>>) {
        if let Some(site) = site {
            self.extras_mut().site_count = Some(SiteCount::new(site.clone(), self.len));
        }
    }

    /// Its memory, still counted by its shard.
    pub(crate) fn into_allocation(self) -> Allocation {
        // SAFETY: the buffer is neither used again nor dropped.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).allocation) }
    }

    /// Drops it, with the hit inlined. For the crates `vramp-c` and `vramp-stand-in` alone.
    #[doc(hidden)]
    #[inline(always)]
    pub fn drop_as(self, thread: CurrentThread<'_>) {
        let (lease, len, mut allocation) = (self.lease, self.len, self.into_allocation());
        let block = Block { id: allocation.block, start: allocation.ptr };
        // SAFETY: the shard counts this buffer, which is not used again.
        unsafe { Self::free_as(thread, lease, len, block, allocation.extras.take()) }
    }

    /// # Safety
    /// As for `free_as`.
    #[inline(never)]
    unsafe fn free(lease: NonNull<Lease>, len: usize, block: Block, extras: Option<Box<Extras>>) {
        // SAFETY: passed on to the caller.
        CurrentThread::with(
            #[inline(always)]
            |thread| unsafe { Self::free_as(thread, lease, len, block, extras) },
        );
    }

    /// # Safety
    /// The lease's shard must count the buffer. The lease may be gone afterwards.
    #[inline(always)]
    unsafe fn free_as(
        thread: CurrentThread<'_>,
        lease: NonNull<Lease>,
        len: usize,
        block: Block,
        extras: Option<Box<Extras>>,
    ) {
        // SAFETY: the shard keeps the lease until it has counted the free, after which neither is used.
        let Lease { shard, origin, .. } = unsafe { lease.as_ref() };
        let last_user = match extras {
            extras if origin.is_forked() => return std::mem::forget(extras),
            None => shard.free(thread, block, len),
            // SAFETY: passed on to the caller.
            Some(extras) => unsafe { Self::free_with_extras(lease, len, extras) },
        };
        drop(last_user);
    }

    /// The result is that of `Shard::count_gone`.
    ///
    /// # Safety
    /// As for `free_as`.
    #[inline(never)]
    unsafe fn free_with_extras(
        lease: NonNull<Lease>,
        len: usize,
        mut extras: Box<Extras>,
    ) -> Option<AnyLease> {
        if let Some(keep_alive) = extras.keep_alive.take() {
            let buffer = Self { lease, len, allocation: ManuallyDrop::new(extras.into()) };
            keep_alive.receive(Box::new(buffer));
            return None;
        }
        // SAFETY: as in `free_as`.
        let lease = unsafe { lease.as_ref() };
        let counted = if extras.owner.is_none() { len } else { 0 };
        let until = extras.prepare_free(lease);
        lease.shard.free_pieces(&mut extras.pieces, counted, until)
    }
}

impl Drop for Buffer {
    /// Passes the fields on by value. If the buffer's address left the caller, each move of it would
    /// go through memory, which costs a third of a hit.
    #[inline(always)]
    fn drop(&mut self) {
        let block = Block { id: self.allocation.block, start: self.allocation.ptr };
        // SAFETY: the shard counts this buffer, which is not used again.
        unsafe { Self::free(self.lease, self.len, block, self.allocation.extras.take()) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {:?})", self.len, self.ptr(), self.stream().id())
    }
}
