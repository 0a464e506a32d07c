//! Allocating on one stream.

use std::fmt;
use std::sync::Arc;

use gpu_sys::Stream;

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
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        if (1..=MAX_LEN).contains(&(len as u64))
            && let Some(block) = self.0.shard.try_alloc(len)
        {
            // SAFETY: `try_alloc` has counted the buffer.
            return Ok(unsafe { Buffer::new(&self.0.lease, len, Placement::Block(block)) });
        }
        self.alloc_aligned(len, ALIGNMENT)
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align`, which must be a power of two.
    #[inline(never)]
    pub fn alloc_aligned(&self, len: usize, align: usize) -> Result<Buffer> {
        let (request, Handle { shard, lease }) = (Request::new(len, align)?, &*self.0);
        let at_hand = shard.state.with(|state| {
            let placement = match len {
                0 => Placement::Empty,
                _ => Placement::Block(request.place(&mut state.heaps[request.class()])?),
            };
            shard.count_alloc(state, len);
            Some(placement)
        });
        let placement = match at_hand {
            Some(placement) => placement,
            None => lease.pool.alloc(lease, len, request)?,
        };
        // SAFETY: both ways have counted the buffer.
        Ok(unsafe { Buffer::new(lease, len, placement) })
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
