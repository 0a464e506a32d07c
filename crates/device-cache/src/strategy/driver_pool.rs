//! `driver-pool`: every call goes to the driver's stream-ordered allocator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gpu_sys::{Device, PoolMemory, PoolSharing, Result, Stream};

use super::Placer;
use crate::backing::{Attempt, unless_short};
use crate::family::Charge;
use crate::holding::Holding;
use crate::pool::{Miss, State};
use crate::{Config, Reuse};

/// A new stream answers in microseconds, unless the driver has made it wait for a busy one.
const HELPER_WAIT: Duration = Duration::from_millis(20);

pub(crate) struct DriverPool {
    pub pool: gpu_sys::DriverPool,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    allocs: AtomicUsize,
    frees: AtomicUsize,
}

/// One allocation from the driver's pool.
pub(crate) struct DriverBlock {
    memory: PoolMemory,
    counts: Arc<Counts>,
    _charge: Charge,
}

impl DriverPool {
    pub(super) fn new(device: &Device, config: &Config) -> Result<Self> {
        let sharing = match config.reuse {
            Reuse::Never => PoolSharing::WhenOrdered,
            Reuse::Finished => PoolSharing::WhenFinished,
            Reuse::Wait => PoolSharing::Freely,
        };
        let max_size = config.limit.filter(|&limit| limit < device.total_memory());
        Ok(Self { pool: device.new_driver_pool(sharing, max_size)?, counts: Arc::default() })
    }

    /// The allocations outstanding, and the calls made.
    pub fn counts(&self) -> (usize, u64) {
        let frees = self.counts.frees.load(Relaxed);
        let allocs = self.counts.allocs.load(Relaxed);
        (allocs.saturating_sub(frees), (allocs + frees) as u64)
    }

    fn alloc(&self, stream: &Stream, size: usize) -> Attempt<PoolMemory> {
        // In a capture the allocation would become part of the graph.
        if let Ok(_no_capture_begins) = stream.device().hold_off_captures()
            && stream.is_in_reach()
            && !stream.is_capturing()?
        {
            return unless_short(self.pool.alloc(stream, size));
        }
        // Once the host has seen the allocation happen, any stream may use it.
        let helper = stream.device().new_stream()?;
        let Some(mut memory) = unless_short(self.pool.alloc(&helper, size))? else {
            return Ok(None);
        };
        if helper.record_event()?.wait_timeout(HELPER_WAIT)? {
            return Ok(Some(memory));
        }
        memory.free_on(&helper).map(|()| None)
    }
}

impl Placer for DriverPool {
    fn largest_hit(&self) -> u64 {
        0
    }

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Holding> {
        let size = miss.request.span();
        let cached = || Ok((self.pool.reserved()?.0 as u64).saturating_sub(state.allocated()));
        let Some(charge) = state.store.charge_outside(size, cached)? else { return Ok(None) };
        let Some(memory) = self.alloc(&miss.lease.stream, size as usize)? else {
            return Ok(None);
        };
        self.counts.allocs.fetch_add(1, Relaxed);
        let ptr = memory.ptr().next_multiple_of(miss.request.align);
        let block = DriverBlock { memory, counts: self.counts.clone(), _charge: charge };
        Ok(Some(Holding::of_driver(ptr, miss.request.size, block)))
    }

    fn outside(&self) -> Option<&DriverPool> {
        Some(self)
    }
}

impl DriverBlock {
    /// Frees it behind all that `stream` has queued. With no stream, or if the call fails, the
    /// device frees it after its next synchronisation.
    pub fn release(mut self, stream: Option<&Stream>) {
        if let Some(Err(error)) = stream.map(|stream| self.memory.free_on(stream)) {
            tracing::warn!(%error, "free put off");
        }
        self.counts.frees.fetch_add(1, Relaxed);
    }
}
