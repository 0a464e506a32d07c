//! `driver-pool`: every call goes to the driver's stream-ordered allocator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gpu_sys::{Device, PoolMemory, PoolSharing, Result, Stream};
use vramp_pages::{Attempt, unless_short};

use super::{Miss, Placer, State};
use crate::config::{Config, Reuse};
use crate::placement::{DriverBlock, Placement};

/// A new stream answers in microseconds, unless the driver has made it wait for a busy one.
const HELPER_WAIT: Duration = Duration::from_millis(20);

pub(crate) struct DriverPool {
    pub pool: gpu_sys::DriverPool,
    allocs: AtomicUsize,
    frees: Arc<AtomicUsize>,
}

impl DriverPool {
    pub(super) fn new(device: &Device, config: &Config) -> Result<Self> {
        let sharing = match config.reuse {
            Reuse::Never => PoolSharing::WhenOrdered,
            Reuse::Finished => PoolSharing::WhenFinished,
            Reuse::Wait => PoolSharing::Freely,
        };
        let max_size = config.limit.filter(|&limit| limit < device.total_memory());
        Ok(Self {
            pool: device.new_driver_pool(sharing, max_size)?,
            allocs: 0.into(),
            frees: Arc::default(),
        })
    }

    /// The allocations outstanding, and the calls made.
    pub fn counts(&self) -> (usize, u64) {
        let frees = self.frees.load(Relaxed);
        let allocs = self.allocs.load(Relaxed);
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

    fn place(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement> {
        let size = miss.need.request.span();
        let cached = || Ok((self.pool.reserved()?.0 as u64).saturating_sub(state.allocated()));
        let Some(charge) = state.table.charge_outside(size, cached)? else { return Ok(None) };
        let Some(memory) = self.alloc(miss.asked.stream, size as usize)? else {
            return Ok(None);
        };
        self.allocs.fetch_add(1, Relaxed);
        let ptr = memory.ptr().next_multiple_of(miss.need.request.align);
        let block = DriverBlock { memory, frees: self.frees.clone(), _charge: charge };
        Ok(Some(Placement::of_driver(ptr, miss.need.request.size, block)))
    }

    fn outside(&self) -> Option<&DriverPool> {
        Some(self)
    }
}
