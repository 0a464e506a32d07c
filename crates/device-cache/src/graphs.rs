//! What the cache knows of the pools for CUDA graphs, which are those of the crate `graph-pool`.

use gpu_sys::{DevicePtr, Stream};
use vramp_pages::FixedRange;

pub use crate::captures::persistent;
pub use crate::stats::{PoolId, PoolStats};

use crate::buffer::Buffer;
use crate::cache::DeviceCache;
use crate::error::Result;
use crate::events::Event;
use crate::instance::Instance;
use crate::pool::stats_of_undeleted;
use crate::request::{ALIGNMENT, BlockRequest, MayBlock};

/// For the crates `graph-pool`, `gpu-sleep`, `ipc-memory` and `vramp-c` alone. It may change with any version.
#[doc(hidden)]
pub mod internal {
    pub use crate::captures::{
        CaptureRouter, CaptureSession, DeviceCaptures, GraphRef, KeepAlive, LaunchWatch, PoolBlock,
        PoolBuffer, SubmitLock, UnlockedLauncher,
    };
    pub use crate::events::{Event, Events};
    pub use crate::internals::Internals;
    pub use crate::pool::{
        Awaiter, Awaiters, DeferredFree, GraphPoolList, GroupMember, Membership, Pool, PoolGroup,
        Streams, TableRef, unless_held_off,
    };
    pub use crate::request::BlockRequest;
    pub use crate::sleep::{BarredGraphs, Reach};
    pub use crate::spill_scope::put_off_spill;
    pub use crate::tracking::CallSite;
    pub use vramp_pages::FixedRange;
}

impl DeviceCache {
    /// The figures of each graph pool that was made from this cache and is not yet deleted.
    pub fn private_pools(&self) -> Vec<PoolStats> {
        if self.check_not_forked().is_err() {
            return Vec::new();
        }
        self.device().poll_deferred();
        stats_of_undeleted(&self.pool().members())
    }
}

// The rest is for `graph-pool` and `vramp-c`, whose frameworks route allocations and order work themselves.
#[doc(hidden)]
impl Instance {
    /// A request for `len` bytes, which a trace is to show as `traced_len`.
    #[track_caller]
    pub fn request(&self, len: usize, traced_len: usize) -> Result<BlockRequest<'_>> {
        let request = self.lease().pool.request(self.stream(), len, ALIGNMENT, MayBlock::Yes)?;
        Ok(BlockRequest { traced_len, ..request })
    }

    /// As [`alloc`](Self::alloc), but a trace shows `traced_len`.
    #[track_caller]
    pub fn alloc_traced(&self, len: usize, traced_len: usize) -> Result<Buffer> {
        self.serve(&self.request(len, traced_len)?)
    }

    /// Serves a request of this instance at `ptr`, where its stream must have that much idle memory.
    pub fn alloc_at(&self, request: &BlockRequest<'_>, ptr: DevicePtr) -> Result<Buffer> {
        let placement = self.lease().pool.alloc_at(&self.lease().shard, request, ptr)?;
        // SAFETY: the pool has counted the buffer.
        Ok(unsafe { Buffer::new(self.lease(), request.len, placement.into()) })
    }

    /// Gives its stream new idle pages at those addresses. Says whether there was room.
    pub fn add_fixed(&self, fixed: &FixedRange) -> Result<bool> {
        self.lease().pool.add_fixed(&self.lease().shard, fixed)
    }

    /// Whether any of the cache's memory, live or idle, is this stream's.
    pub fn holds_memory(&self) -> bool {
        !self.lease().shard.is_empty()
    }

    /// Takes over all idle memory of `other`.
    ///
    /// # Safety
    /// Both must be of one cache, and this stream must follow all work on that memory.
    pub unsafe fn inherit_idle_memory(&self, other: &Instance) {
        self.lease().pool.transfer_idle_memory(&other.lease().shard, &self.lease().shard);
    }
}

#[doc(hidden)]
impl Buffer {
    /// Writes to the trace that `stream` uses it, and does nothing else.
    pub fn trace_use(&self, stream: &Stream) {
        let events = &self.lease().pool.events;
        let key = self.existing_extras().map_or(self.ptr(), |extras| extras.pieces.key);
        events.emit(Event::Shared { key, stream: stream.id() });
    }
}
