//! Pools that a framework names and counts.
//!
//! Its waits and launches cannot be seen. So a pool has a *part* for each stream, and a freed block
//! is reused only there, which needs no order but the stream's own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_cache::graphs::PrivatePool;
use device_cache::{Buffer, Instance};
use gpu_sys::{Attachment, CaptureId, Deferred, DeviceEnd, RawStream, Stream, StreamId};

use crate::memory::Memory;
use crate::status::{Failure, Result};
use crate::streams::Lane;
use crate::{Status, lock, process};

/// Names a pool on one device. The caller chooses it. Zeros stand for the cache itself, and a
/// `first` of all ones is reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId {
    /// One half of the name.
    pub first: u64,
    /// The other.
    pub second: u64,
}

#[derive(Default)]
pub(crate) struct Pools {
    by_id: BTreeMap<PoolId, Pool>,
    made_for_captures: u64,
}

#[derive(Default)]
struct Pool {
    users: u64,
    parts: Vec<Part>,
    lends: bool,
    /// The capture that it was made for, if nobody announced that.
    unannounced: Option<CaptureId>,
}

#[derive(Clone)]
pub(crate) struct Part {
    key: Key,
    pub id: device_cache::graphs::PoolId,
    pub raw: RawStream,
    pub memory: PrivatePool,
    instance: Instance,
    /// Whether the trace has begun a capture for it.
    is_in_capture: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Stream(StreamId),
    Captured(RawStream),
}

/// The memory of a released pool, whose graphs may be running on any stream.
struct Retiring {
    _parts: Vec<Part>,
    end: DeviceEnd,
}

/// A graph's count of the pool that was made for it.
struct GraphsUse(std::ffi::c_int, PoolId);

impl PoolId {
    pub(crate) const CACHE: Self = Self { first: 0, second: 0 };
    const RESERVED: u64 = u64::MAX;

    fn unknown(self) -> Failure {
        let Self { first, second } = self;
        Status::InvalidArgument.because(format_args!("there is no pool ({first}, {second})"))
    }
}

impl Pools {
    fn get(&mut self, id: PoolId) -> Result<&mut Pool> {
        self.by_id.get_mut(&id).ok_or_else(|| id.unknown())
    }
}

impl Memory {
    pub fn retain_pool(&self, id: PoolId) -> Result<()> {
        if id == PoolId::CACHE || id.first == PoolId::RESERVED {
            return Err(Status::InvalidArgument.because("no pool can have this id"));
        }
        lock(&self.pools).by_id.entry(id).or_default().users += 1;
        Ok(())
    }

    pub fn release_pool(&self, id: PoolId) -> Result<()> {
        let mut pools = lock(&self.pools);
        let pool = pools.get(id)?;
        if pool.users == 1 && self.routes.lead_to(id) {
            return Err(Status::InUse.because("allocations are still routed to the pool"));
        }
        pool.users -= 1;
        let released = (pool.users == 0).then(|| pools.by_id.remove(&id)).flatten();
        drop(pools);
        if let Some(_parts) = released.map(|pool| pool.parts).filter(|parts| !parts.is_empty()) {
            self.device().defer(Retiring { _parts, end: self.device().present_end() });
        }
        Ok(())
    }

    pub fn pool_users(&self, id: PoolId) -> u64 {
        lock(&self.pools).by_id.get(&id).map_or(0, |pool| pool.users)
    }

    pub fn set_lending(&self, id: PoolId, lends: bool) -> Result<()> {
        lock(&self.pools).get(id).map(|pool| pool.lends = lends)
    }

    pub fn lenders(&self) -> Vec<PoolId> {
        lock(&self.pools).by_id.iter().filter(|(_, pool)| pool.lends).map(|(&id, _)| id).collect()
    }

    pub fn parts_of(&self, id: PoolId) -> Result<Vec<Part>> {
        lock(&self.pools).get(id).map(|pool| pool.parts.clone())
    }

    /// Waits for the device, and returns the memory of the pools that have been released.
    pub fn collect(&self) -> Result<()> {
        if !self.device().poll_deferred() {
            self.device().synchronize_timeout(self.cache.max_wait())?;
        }
        Ok(())
    }

    pub fn alloc_in(&self, id: PoolId, len: usize, lane: &Lane) -> Result<Buffer> {
        self.recycle_finished();
        let part = self.part_for(id, lane)?;
        if self.is_recorded && self.routes.lead_to(id) {
            part.trace_capture(lane.stream().is_capturing()?);
        }
        // SAFETY: only one stream allocates from a part, and a block that others use is dropped
        // after their work. The part outlives the launches of the pool's graphs.
        Ok(unsafe { part.memory.alloc_unordered(&part.instance, len) }?)
    }

    /// Serves a capture that nobody announced from a pool of its own, which its graph keeps.
    pub fn alloc_unannounced(
        &self,
        len: usize,
        lane: &Lane,
        stream: &Stream,
    ) -> Result<(Buffer, PoolId)> {
        let _notice = stream.announce_capture()?;
        let ended = || Status::Capture.because("the capture has ended");
        let (capture, mut pools) = (stream.capture()?.ok_or_else(ended)?, lock(&self.pools));
        let unannounced = Some(capture.id());
        let known = pools.by_id.iter().find(|(_, pool)| pool.unannounced == unannounced);
        let id = match known {
            Some((&id, _)) => id,
            None => {
                pools.made_for_captures += 1;
                let id = PoolId { first: PoolId::RESERVED, second: pools.made_for_captures };
                // A failure never drops the attachment, and a success not before the capture ends.
                capture.attach(Arc::new(GraphsUse(self.ordinal, id)))?;
                pools.by_id.insert(id, Pool { users: 1, unannounced, ..Pool::default() });
                id
            }
        };
        drop(pools);
        Ok((self.alloc_in(id, len, lane)?, id))
    }

    fn part_for(&self, id: PoolId, lane: &Lane) -> Result<Part> {
        let raw = lane.stream().as_raw();
        let (key, instance) = match lane {
            Lane::Registered(instance) => (Key::Stream(instance.stream().id()), instance),
            Lane::Stranger(_, stream) => (Key::Stream(stream.id()), &self.default_instance),
            Lane::Captured(_) => (Key::Captured(raw), &self.default_instance),
        };
        let find = |pool: &Pool| pool.parts.iter().find(|part| part.key == key).cloned();
        if let Some(part) = find(lock(&self.pools).get(id)?) {
            return Ok(part);
        }
        let known: Vec<_> = self.cache.private_pools().iter().map(|it| it.id).collect();
        let memory = PrivatePool::new(&self.cache)?;
        let (newest, part_id) = (known.iter().max().copied(), memory.stats().id);
        self.books.with(|books| {
            // Another thread may have added one since the list was made.
            books.parts.retain(|part, _| known.contains(part) || Some(*part) > newest);
            books.parts.insert(part_id, (id, raw));
        });
        let part = Part {
            key,
            id: part_id,
            raw,
            memory,
            instance: instance.clone(),
            is_in_capture: Arc::default(),
        };
        let mut pools = lock(&self.pools);
        let pool = pools.get(id)?;
        Ok(find(pool).unwrap_or_else(|| {
            pool.parts.push(part.clone());
            part.clone()
        }))
    }
}

impl Part {
    pub fn trace_capture(&self, is_open: bool) {
        if self.is_in_capture.swap(is_open, Relaxed) != is_open {
            self.memory.trace_capture(self.instance.stream(), is_open);
        }
    }
}

impl Deferred for Retiring {
    fn try_release(&mut self, after_synchronize: bool) -> bool {
        after_synchronize || self.end.has_passed()
    }
}

impl Attachment for GraphsUse {}

impl Drop for GraphsUse {
    fn drop(&mut self) {
        if let Ok(Some(memory)) = process::used_memory(self.0) {
            // It fails only if the caller has released this pool, which is not theirs.
            let _ = memory.release_pool(self.1);
        }
    }
}
