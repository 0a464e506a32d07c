//! Allocating on one stream.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Weak};

use gpu_sys::lock::{CurrentThread, Mutex, rank};
use gpu_sys::sync::{Scope, SyncPoint, Timeline};
use gpu_sys::{AnyStream, Mark, OpenCapture, Origin, RawStream, Stream};
use vramp_placement::{Block, size_for};

use crate::buffer::{Allocation, Buffer, Fence, Owner};
use crate::captures::{PoolBuffer, is_persistent};
use crate::error::{CaptureError, ErrorKind, Result};
use crate::events::Event;
use crate::lease::Lease;
use crate::placement::{Pieces, Placement};
use crate::pool::Pool;
use crate::request::{ALIGNMENT, BlockRequest, MayBlock};
use crate::shard::{ScratchOwner, SharedShard, Visitor};

/// A cache on one stream. Clones are cheap, and any thread may use them.
///
/// It owns the stream's [scratch](Self::scratch) and cached memory, and keeps the stream and the
/// cache alive. The last clone frees the scratch. Once its buffers have gone too, it lets go of the
/// stream, which destroys an owned one, and what it had cached serves other streams.
#[derive(Clone)]
pub struct Instance(pub(crate) Arc<Handle>);

/// What the clones of an instance share. It counts as one user of a lease.
pub(crate) struct Handle {
    /// The same as the lease's, one pointer closer.
    shard: SharedShard,
    /// Longer requests, and all when the pool tracks or poisons, take the general path.
    largest_hit: u64,
    origin: Origin,
    lease: Arc<Lease>,
    pub scratch: Mutex<rank::Scratch, Option<Buffer>>,
    /// Enters it among the streams on which cudarc may touch typed buffers.
    #[cfg(feature = "cuda")]
    pub lent_to_cudarc: std::sync::Once,
}

impl Instance {
    /// The caller holds the pool's lock, so that the shard is not retired meanwhile.
    pub(crate) fn new(pool: &Arc<Pool>, shard: &SharedShard, stream: &Stream) -> Self {
        let (known, lease) = shard.state.with(|state| {
            let known = state.instance.as_ref().and_then(Weak::upgrade);
            state.instances += usize::from(known.is_none());
            (known, state.lease.clone())
        });
        if let Some(handle) = known {
            return Self(downcast(handle));
        }
        let lease = lease.map_or_else(|| Lease::new(pool, shard, stream), downcast);
        let is_plain = !pool.config.track && !pool.config.poison;
        let largest_hit = if is_plain { pool.largest_hit() } else { 0 };
        let (origin, scratch) = (lease.origin, Mutex::default());
        let handle = Arc::new(Handle {
            shard: shard.clone(),
            largest_hit,
            origin,
            lease,
            scratch,
            #[cfg(feature = "cuda")]
            lent_to_cudarc: std::sync::Once::new(),
        });
        shard.state.with(|state| {
            state.instance = Some(Arc::<Handle>::downgrade(&handle));
            state.lease = Some(handle.lease.clone());
        });
        Self(handle)
    }

    /// The stream whose order its buffers follow.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.0.lease.stream
    }

    /// Allocates `len` bytes with unspecified contents, for work queued on this stream from now on.
    ///
    /// Zero bytes give an empty buffer with a null pointer, and no driver call. When memory is
    /// short this may make the stream wait for others, and before refusing may wait on the host for
    /// [`max_wait`](crate::Config::max_wait) and call the [callback](crate::Config::on_pressure).
    /// The last thing that it tries is to [spill](crate::Config::spill).
    ///
    /// During a capture that has a [graph pool](crate::graphs), the memory comes from there.
    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let hit = CurrentThread::with(
            #[inline(always)]
            |thread| self.0.try_hit(thread, len),
        );
        let allocation = match hit {
            Some(block) => Allocation::plain(block),
            None => {
                // Moved field by field, or the hit's result would pass through memory too.
                let Allocation { ptr, block, extras } = self.place(len)?;
                Allocation { ptr, block, extras }
            }
        };
        // SAFETY: both ways have counted the buffer.
        Ok(unsafe { Buffer::new(self.lease(), len, allocation) })
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align`, which must be a power of two.
    #[track_caller]
    pub fn alloc_aligned(&self, len: usize, align: usize) -> Result<Buffer> {
        if align.is_power_of_two() && align <= ALIGNMENT {
            return self.alloc(len);
        }
        self.alloc_general(len, align, MayBlock::Yes)
    }

    /// As [`alloc`](Self::alloc), but refuses rather than wait, on the host or on the GPU, call
    /// the callback, or spill for lack of room. It may still call the driver for more memory.
    #[track_caller]
    pub fn try_alloc(&self, len: usize) -> Result<Buffer> {
        self.alloc_general(len, ALIGNMENT, MayBlock::No)
    }

    /// Makes later work on this stream wait for what `other` has queued so far. The host does not wait.
    ///
    /// Unlike [`Stream::wait_stream`], the cache knows of this wait. What `other` has freed, or has
    /// [last used](Buffer::record_last_use), before it can then be reused here at no further cost,
    /// unless the cache has [`hidden_waits`](crate::Config::hidden_waits).
    ///
    /// If `other` is being captured, this stream joins that capture. A stream that is in one cannot
    /// wait for a stream outside it.
    pub fn wait_for(&self, other: &Instance) -> Result<()> {
        self.lease().check_not_forked()?;
        let (stream, captures) = (self.stream(), &other.lease().captures);
        match (stream.capture_id()?, other.stream().capture()?) {
            // A stream that it synchronises with is being captured.
            (None, None) if stream.as_raw() == RawStream::DEFAULT && stream.is_capturing()? => {
                Err(ErrorKind::Unordered.into())
            }
            // Its timeline's events are on the whole device, which may wait for this very stream.
            (None, None) if other.timeline().scope() == Scope::Device => {
                match other.stream().mark()? {
                    Mark::Finished => Ok(()),
                    Mark::Pending(event) => Ok(stream.wait_event(&event)?),
                    _ => Err(ErrorKind::Unordered.into()),
                }
            }
            (None, None) => self.wait_until(&other.lease().now()),
            (None, Some(_)) if stream.as_raw() == RawStream::DEFAULT => {
                Err(CaptureError::DefaultStream.into())
            }
            (own, Some(capture)) if own.is_none_or(|own| own == capture.id()) => {
                let _submitting = captures.submit_lock.shared();
                captures.wait_in(&capture, stream, other.stream())
            }
            _ => Err(ErrorKind::Unordered.into()),
        }?;
        let (stream, awaited) = (stream.id(), other.stream().id());
        if stream != awaited && self.stream().device() == other.stream().device() {
            self.lease().pool.events.emit(Event::Waited { stream, awaited });
        }
        Ok(())
    }

    /// The work queued on this stream so far, such as a kernel that has just been launched. It is refused
    /// during a capture.
    pub fn fence(&self) -> Result<Fence> {
        self.lease().check_not_forked()?;
        self.stream().refuse_capture()?;
        Ok(Fence::new([self.lease().now()].into_iter()))
    }

    #[inline]
    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.0.lease
    }

    /// The capture that its stream belongs to. It costs one load when none is announced.
    pub(crate) fn announced_capture(&self) -> Result<Option<OpenCapture>> {
        let stream = self.stream();
        Ok(if stream.device().has_open_capture() { stream.capture()? } else { None })
    }

    /// The rest of `alloc`, if that is no hit.
    #[cold]
    #[track_caller]
    fn place(&self, len: usize) -> Result<Allocation> {
        self.alloc_general(len, ALIGNMENT, MayBlock::Yes).map(Buffer::into_allocation)
    }

    #[track_caller]
    fn alloc_general(&self, len: usize, align: usize, may_block: MayBlock) -> Result<Buffer> {
        self.serve(&self.lease().pool.request(self.stream(), len, align, may_block)?)
    }

    pub(crate) fn serve(&self, request: &BlockRequest<'_>) -> Result<Buffer> {
        let capture = if request.len > 0 { self.announced_capture()? } else { None };
        let Some(capture) = capture else { return self.alloc_from_cache(request) };
        match self.lease().captures.session_of(&capture)?.filter(|_| !is_persistent()) {
            Some(session) => Ok(self.adopt_block(session.alloc(request)?, Some(request))),
            None => {
                let buffer = self.alloc_from_cache(request)?;
                buffer.use_in(&capture, None).map(|()| buffer)
            }
        }
    }

    pub(crate) fn alloc_from_cache(&self, request: &BlockRequest<'_>) -> Result<Buffer> {
        let lease @ Lease { shard, pool, .. } = &**self.lease();
        let at_hand = shard.state.with(|state| {
            let placement = match request.len as u64 {
                0 => Placement::Other(Pieces::uncounted(0, 0)),
                len if len > pool.largest_hit() || request.spill_scope.is_cold() => return None,
                _ => Placement::Plain(state.place_at_hand(request.shape)?),
            };
            shard.admit(state, &placement, request);
            Some(placement)
        });
        let placement = at_hand.map_or_else(|| pool.alloc(shard, request), Ok)?;
        let cold_count = pool.count_cold(request, &placement);
        // SAFETY: both ways have counted the buffer.
        let mut buffer = unsafe { Buffer::new(lease, request.len, placement.into()) };
        if cold_count.is_some() {
            buffer.extras_mut().cold_count = cold_count;
        }
        if pool.config.poison {
            // A buffer with no extras would be freed as by a hit.
            buffer.extras_mut();
        }
        buffer.track(request.site.as_ref());
        Ok(buffer)
    }
}

// For the crates `graph-pool`, `vramp-c` and `vramp-stand-in` alone. These may change with any version.
#[doc(hidden)]
impl Instance {
    /// Allocates as [`alloc`](Self::alloc) does if that is a hit, and otherwise does nothing.
    #[inline(always)]
    pub fn alloc_if_hit(&self, thread: CurrentThread<'_>, len: usize) -> Option<Buffer> {
        // SAFETY: a hit counts the buffer.
        self.0
            .try_hit(thread, len)
            .map(|it| unsafe { Buffer::new(self.lease(), len, Allocation::plain(it)) })
    }

    /// The buffer for a block that a graph pool has placed for its stream.
    pub fn adopt_block(&self, placed: PoolBuffer, request: Option<&BlockRequest<'_>>) -> Buffer {
        let PoolBuffer { ptr, len, keep_alive, block } = placed;
        let pieces = Pieces::uncounted(ptr, size_for(len));
        // SAFETY: the shard holds the lease of a live instance.
        let mut buffer =
            unsafe { Buffer::uncounted(self.lease(), len, pieces, Owner::GraphPool(block)) };
        buffer.extras_mut().keep_alive = keep_alive.into();
        buffer.track(request.and_then(|request| request.site.as_ref()));
        buffer
    }

    /// The clock by which its frees are stamped.
    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.shard.timeline
    }

    /// Makes its stream wait on the GPU for `point`, unless it follows that already.
    pub fn wait_until(&self, point: &SyncPoint) -> Result<()> {
        self.lease().wait_until(point)
    }

    /// An error in a forked child.
    #[inline]
    pub fn check_not_forked(&self) -> Result<()> {
        self.lease().check_not_forked()
    }
}

impl<'a> From<&'a Instance> for AnyStream<'a> {
    fn from(instance: &'a Instance) -> Self {
        Self::Own(instance.stream())
    }
}

/// A shard holds its lease and its instance without knowing their types.
fn downcast<T: Any + Send + Sync>(held: Arc<dyn Any + Send + Sync>) -> Arc<T> {
    held.downcast().expect("only `Instance::new` sets them")
}

impl Handle {
    #[inline(always)]
    fn try_hit(&self, thread: CurrentThread<'_>, len: usize) -> Option<Block> {
        let may_hit =
            (len as u64).wrapping_sub(1) < self.largest_hit && self.origin.is_undisturbed();
        if may_hit { self.shard.try_alloc(thread, len) } else { None }
    }
}

impl ScratchOwner for Handle {
    fn release_scratch(&self) -> bool {
        let kept = self.scratch.lock().take();
        kept.is_some()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.scratch.get_mut().take());
        // In a forked child the shard then keeps the lease, so nothing more is dropped.
        if !self.origin.is_forked() {
            drop(self.shard.state.with(|state| {
                state.instances -= 1;
                // A trim then retires the shard, if that has no user left.
                self.shard.mark_dirty_for(state, &[Visitor::Trim]);
                state.take_unused_lease()
            }));
        }
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Instance").field(&self.0.lease).finish()
    }
}
