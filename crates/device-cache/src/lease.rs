//! What keeps a shard's stream and pool alive.

use std::fmt;
use std::sync::Arc;

use gpu_sys::sync::{SyncPoint, Timeline};
use gpu_sys::{Origin, Stream};

use crate::captures::DeviceCaptures;
use crate::error::{ErrorKind, Result, check_not_forked};
use crate::pool::Pool;
use crate::shard::SharedShard;

/// The shard holds this for as long as it has an instance or a buffer, which therefore need no count
/// of their own. So do other streams' buffers that its stream uses.
pub(crate) struct Lease {
    pub shard: SharedShard,
    pub origin: Origin,
    pub stream: Stream,
    pub pool: Arc<Pool>,
    pub captures: Arc<DeviceCaptures>,
    /// cudarc's name for the stream, once it is adopted or lent to that crate.
    #[cfg(feature = "cuda")]
    pub adopted: std::sync::OnceLock<Arc<cudarc::driver::CudaStream>>,
}

impl Lease {
    pub fn new(pool: &Arc<Pool>, shard: &SharedShard, stream: &Stream) -> Arc<Self> {
        shard.timeline.open(stream);
        Arc::new(Self {
            shard: shard.clone(),
            origin: pool.device.origin(),
            stream: stream.clone(),
            pool: pool.clone(),
            captures: DeviceCaptures::of(&pool.device),
            #[cfg(feature = "cuda")]
            adopted: Default::default(),
        })
    }

    #[inline]
    pub fn check_not_forked(&self) -> Result<()> {
        check_not_forked(self.origin)
    }

    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.shard.timeline
    }

    /// The work that its stream has been given so far.
    pub fn now(&self) -> SyncPoint {
        self.shard.now()
    }

    /// Makes its stream wait on the GPU for `point`, unless it follows that already.
    pub fn wait_until(&self, point: &SyncPoint) -> Result<()> {
        let (timeline, SyncPoint { timeline: other, stamp }) = (self.timeline(), point);
        if !point.precedes(timeline) && timeline.follow(&self.stream, other, *stamp)? < *stamp {
            return Err(ErrorKind::Unordered.into());
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shard.timeline.close();
        // That stream's drop would call the driver, which is not always allowed.
        #[cfg(feature = "cuda")]
        if !self.origin.is_usable() {
            std::mem::forget(self.adopted.take());
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {:?}", self.stream.id(), self.stream.device())
    }
}
