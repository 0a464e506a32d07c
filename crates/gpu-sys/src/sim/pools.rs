//! The driver's memory pools. They enforce stream order, but unlike the real ones cache nothing.

use std::collections::BTreeMap;

use super::handles::Handles;
use super::memory::{Memory, Outcome};
use crate::backend::RawPool;
use crate::{DevicePtr, ErrorKind};

pub(super) struct Pool {
    pub max_size: usize,
    pub reserved: usize,
    pub peak: usize,
}

pub(super) struct Pools {
    pub pools: Handles<Pool>,
    /// The pool and the length of each.
    pub allocations: BTreeMap<DevicePtr, (RawPool, usize)>,
}

impl Pools {
    pub fn new() -> Self {
        Self { pools: Handles::new(), allocations: BTreeMap::new() }
    }

    pub fn get(&mut self, pool: RawPool) -> Outcome<&mut Pool> {
        self.pools.live.get_mut(&pool).ok_or(ErrorKind::InvalidArgument)
    }

    pub fn alloc(
        &mut self,
        memory: &mut Memory,
        device: usize,
        raw: RawPool,
        len: usize,
    ) -> Outcome<DevicePtr> {
        let pool = self.get(raw)?;
        if len > pool.max_size - pool.reserved {
            return Err(ErrorKind::OutOfMemory);
        }
        let ptr = memory.alloc(device, len as u64)?;
        pool.reserved += len;
        pool.peak = pool.peak.max(pool.reserved);
        self.allocations.insert(ptr, (raw, len));
        Ok(ptr)
    }

    pub fn free(&mut self, memory: &mut Memory, ptr: DevicePtr) -> Outcome<()> {
        let (pool, len) = self.allocations.remove(&ptr).ok_or(ErrorKind::InvalidArgument)?;
        self.get(pool)?.reserved -= len;
        memory.free(ptr)
    }
}
