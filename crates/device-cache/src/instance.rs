//! Allocating on one stream.

use std::fmt;
use std::sync::Arc;

use gpu_sys::Stream;

use crate::buffer::Holding;
use crate::pool::{Placement, Pool};
use crate::request::{ALIGNMENT, MAX_LEN, Request};
use crate::shard::Shard;
use crate::{Buffer, Result};

/// A cache on one stream. Clones are cheap, and any thread may use them.
///
/// It keeps its stream and its cache alive, and so do its buffers. When the last of them has gone,
/// the memory that it had cached serves other streams.
#[derive(Clone)]
pub struct Instance(Arc<Handle>);

/// Counts as one user of a lease.
struct Handle {
    /// The same as the lease's, one pointer closer.
    shard: Arc<Shard>,
    lease: Arc<Lease>,
}

/// A shard's hold on its stream and its pool, for as long as it has users.
pub(crate) struct Lease {
    pub shard: Arc<Shard>,
    pub stream: Stream,
    pool: Arc<Pool>,
}

impl Instance {
    /// The caller holds the pool's lock, so that the shard is not retired meanwhile.
    pub(crate) fn new(pool: &Arc<Pool>, shard: &Arc<Shard>, stream: &Stream) -> Self {
        let lease = shard.state.with(|state| {
            state.handles += 1;
            state.lease.clone()
        });
        let lease = lease.unwrap_or_else(|| {
            shard.timeline.open(stream);
            let lease = Lease { shard: shard.clone(), stream: stream.clone(), pool: pool.clone() };
            shard.state.with(|state| state.lease.insert(Arc::new(lease)).clone())
        });
        Self(Arc::new(Handle { shard: shard.clone(), lease }))
    }

    /// The stream whose order its buffers follow.
    pub fn stream(&self) -> &Stream {
        &self.0.lease.stream
    }

    /// Allocates `len` bytes with unspecified contents, for work queued on this stream from now on.
    ///
    /// Zero bytes give an empty buffer with a null pointer, and no driver call. When memory is
    /// short this may make the stream wait for others, and before refusing may wait on the host.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        let hit =
            if (1..=MAX_LEN).contains(&(len as u64)) { self.0.shard.try_alloc(len) } else { None };
        let holding = match hit {
            Some(block) => Holding::block(block),
            None => self.place(len, ALIGNMENT)?,
        };
        // SAFETY: both ways have counted the buffer.
        Ok(unsafe { Buffer::new(&self.0.lease, len, holding) })
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align`, which must be a power of two.
    pub fn alloc_aligned(&self, len: usize, align: usize) -> Result<Buffer> {
        if align.is_power_of_two() && align <= ALIGNMENT {
            return self.alloc(len);
        }
        let holding = self.place(len, align)?;
        // SAFETY: `place` has counted the buffer.
        Ok(unsafe { Buffer::new(&self.0.lease, len, holding) })
    }

    /// Places and counts any buffer.
    #[cold]
    fn place(&self, len: usize, align: usize) -> Result<Holding> {
        let (request, Handle { shard, lease }) = (Request::new(len, align)?, &*self.0);
        let at_hand = shard.state.with(|state| {
            let holding = match len {
                0 => Holding::empty(),
                _ => Holding::block(request.place(state.heap_at_hand(request.class())?)?),
            };
            shard.count_alloc(state, len);
            Some(holding)
        });
        match at_hand {
            Some(holding) => Ok(holding),
            None => Ok(match lease.pool.alloc(lease, len, request)? {
                Placement::Block(block) => Holding::block(block),
                Placement::Stitched { ptr, blocks, view } => Holding::stitched(ptr, blocks, view),
            }),
        }
    }

    pub(crate) fn shard(&self) -> &Arc<Shard> {
        &self.0.shard
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.shard.state.with(|state| {
            state.handles -= 1;
            state.take_unused_lease()
        }));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shard.timeline.close();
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
