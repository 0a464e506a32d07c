//! Allocating on one stream.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use gpu_sys::{Mark, OpenCapture, Origin, RawStream, Stream};

use crate::error::check_not_forked;
use crate::holding::Holding;
use crate::pool::{Patience, Pool};
use crate::record::Event;
use crate::request::{ALIGNMENT, Request};
use crate::shard::Shard;
use crate::timeline::{Moment, Timeline};
use crate::{Buffer, CaptureError, ErrorKind, Result};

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
    shard: Arc<Shard>,
    /// Longer requests, and all when the pool tracks or poisons, take the general path.
    largest_hit: u64,
    origin: Origin,
    lease: Arc<Lease>,
    pub scratch: Mutex<Option<Buffer>>,
}

/// A shard's hold on its stream and its pool, for as long as it has users.
pub(crate) struct Lease {
    pub shard: Arc<Shard>,
    pub origin: Origin,
    pub stream: Stream,
    pub pool: Arc<Pool>,
    #[cfg(feature = "cuda")]
    pub adopted: crate::cudarc::Adopted,
}

impl Instance {
    /// The caller holds the pool's lock, so that the shard is not retired meanwhile.
    pub(crate) fn new(pool: &Arc<Pool>, shard: &Arc<Shard>, stream: &Stream) -> Self {
        let (handle, lease) = shard.state.with(|state| {
            let handle = state.handle.upgrade();
            state.handles += usize::from(handle.is_none());
            (handle, state.lease.clone())
        });
        if let Some(handle) = handle {
            return Self(handle);
        }
        let origin = pool.device.origin();
        let lease = lease.unwrap_or_else(|| {
            shard.timeline.open(stream);
            Arc::new(Lease {
                shard: shard.clone(),
                origin,
                stream: stream.clone(),
                pool: pool.clone(),
                #[cfg(feature = "cuda")]
                adopted: Default::default(),
            })
        });
        let is_plain = !pool.config.track && !pool.config.poison;
        let largest_hit = if is_plain { pool.placer.largest_hit() } else { 0 };
        let scratch = Mutex::default();
        let handle = Arc::new(Handle { shard: shard.clone(), largest_hit, origin, lease, scratch });
        shard.state.with(|state| {
            (state.handle, state.lease) = (Arc::downgrade(&handle), Some(handle.lease.clone()));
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
    ///
    /// During a capture that has a [private pool](crate::graphs), the memory comes from there.
    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let handle = &*self.0;
        let may_hit =
            (len as u64).wrapping_sub(1) < handle.largest_hit && handle.origin.is_undisturbed();
        let holding = match if may_hit { handle.shard.try_alloc(len) } else { None } {
            Some(block) => Holding::block(block),
            None => {
                // Moved field by field, or the hit's result would pass through memory too.
                let Holding { ptr, block, general } =
                    self.place(len, ALIGNMENT, Patience::Bounded)?;
                Holding { ptr, block, general }
            }
        };
        // SAFETY: both ways have counted the buffer.
        Ok(unsafe { Buffer::new(&handle.lease, len, holding) })
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align`, which must be a power of two.
    #[track_caller]
    pub fn alloc_aligned(&self, len: usize, align: usize) -> Result<Buffer> {
        if align.is_power_of_two() && align <= ALIGNMENT {
            return self.alloc(len);
        }
        self.alloc_general(len, align, Patience::Bounded)
    }

    /// As [`alloc`](Self::alloc), but refuses rather than wait, on the host or on the GPU, or call
    /// the callback. It may still call the driver for more memory.
    #[track_caller]
    pub fn try_alloc(&self, len: usize) -> Result<Buffer> {
        self.alloc_general(len, ALIGNMENT, Patience::None)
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
        let (stream, graphs) = (self.stream(), &other.lease().pool.family.graphs);
        match (stream.capture_id()?, other.stream().capture()?) {
            // A stream that it synchronises with is being captured.
            (None, None) if stream.as_raw() == RawStream::DEFAULT && stream.is_capturing()? => {
                Err(ErrorKind::Unordered.into())
            }
            // Its timeline's events are on the whole device, which may wait for this very stream.
            (None, None) if other.timeline().covers_device => match other.stream().mark()? {
                Mark::Finished => Ok(()),
                Mark::Pending(event) => Ok(stream.wait_event(&event)?),
                _ => Err(ErrorKind::Unordered.into()),
            },
            (None, None) => self.wait_until(&Moment::now(other.timeline())),
            (None, Some(_)) if stream.as_raw() == RawStream::DEFAULT => {
                Err(CaptureError::DefaultStream.into())
            }
            (own, Some(capture)) if own.is_none_or(|own| own == capture.id()) => {
                let _turn = graphs.turns.shared();
                graphs.wait_in(&capture, stream, other.stream())
            }
            _ => Err(ErrorKind::Unordered.into()),
        }?;
        let (stream, awaited) = (stream.id(), other.stream().id());
        if stream != awaited && self.stream().device() == other.stream().device() {
            self.lease().pool.note(|_| Event::Wait { stream, awaited });
        }
        Ok(())
    }

    pub(crate) fn wait_until(&self, moment: &Moment) -> Result<()> {
        let timeline = self.timeline();
        if !timeline.follows(moment) && timeline.follow(self.stream(), moment)? < moment.stamp {
            return Err(ErrorKind::Unordered.into());
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn lease(&self) -> &Lease {
        &self.0.lease
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.shard.timeline
    }

    #[track_caller]
    fn alloc_general(&self, len: usize, align: usize, patience: Patience) -> Result<Buffer> {
        let holding = self.place(len, align, patience)?;
        // SAFETY: `place` has counted the buffer.
        Ok(unsafe { Buffer::new(self.lease(), len, holding) })
    }

    /// Places and counts any buffer.
    #[cold]
    #[track_caller]
    fn place(&self, len: usize, align: usize, patience: Patience) -> Result<Holding> {
        let request = Request::new(len, align)?;
        self.lease().check_not_forked()?;
        let capture = if len > 0 { self.announced_capture()? } else { None };
        let buffer = match &capture {
            Some(capture) => self.alloc_in_capture(capture, (len, request), patience),
            None => self.alloc_uncaptured(len, request, patience),
        };
        buffer.map(Buffer::into_holding)
    }

    /// The capture that its stream belongs to. It costs one load when none is announced.
    pub(crate) fn announced_capture(&self) -> Result<Option<OpenCapture>> {
        let stream = self.stream();
        Ok(if stream.device().has_open_capture() { stream.capture()? } else { None })
    }

    /// Allocates from the cache's own pool.
    #[track_caller]
    pub(crate) fn alloc_uncaptured(
        &self,
        len: usize,
        request: Request,
        patience: Patience,
    ) -> Result<Buffer> {
        let lease @ Lease { shard, pool, .. } = self.lease();
        let site = pool.site_at(Location::caller());
        let at_hand = shard.state.with(|state| {
            let holding = match len as u64 {
                0 => Holding::empty(),
                len if len > pool.placer.largest_hit() => return None,
                _ => Holding::block(state.place_at_hand(request)?),
            };
            shard.admit(state, &holding, len, site.as_ref());
            Some(holding)
        });
        let from_pool = || pool.alloc(lease, (len, request), patience, site.as_ref());
        let mut holding = at_hand.map_or_else(from_pool, Ok)?;
        if pool.config.poison {
            holding.generalise(len);
        }
        // SAFETY: both ways have counted the buffer.
        let mut buffer = unsafe { Buffer::new(lease, len, holding) };
        buffer.track(site);
        Ok(buffer)
    }
}

impl Lease {
    #[inline]
    pub fn check_not_forked(&self) -> Result<()> {
        check_not_forked(self.origin)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.scratch.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        // In a forked child the shard then keeps the lease, so nothing more is dropped.
        if !self.origin.is_forked() {
            drop(self.shard.state.with(|state| {
                state.handles -= 1;
                state.take_unused_lease()
            }));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shard.timeline.close();
        #[cfg(feature = "cuda")]
        self.adopted.let_go(self.origin);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {:?}", self.stream.id(), self.stream.device())
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Instance").field(&self.0.lease).finish()
    }
}
