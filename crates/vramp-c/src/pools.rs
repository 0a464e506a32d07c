//! Pools that a framework names and counts.
//!
//! Its waits and launches cannot be seen. So a pool has a *part* for each stream, and a freed block
//! is reused only there, which needs no order but the stream's own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_cache::graphs::PrivatePool;
use device_cache::{Buffer, Instance};
use gpu_sys::{Attachment, CaptureId, RawStream, Stream, StreamId, StreamTag};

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
    released: Vec<Released>,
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
    /// `None` for a stream that cannot be told from others, which gets a new part each time.
    key: Option<Key>,
    pub id: device_cache::graphs::PoolId,
    pub raw: RawStream,
    pub memory: PrivatePool,
    instance: Instance,
    /// Whether the trace has begun a capture for it.
    is_in_capture: Arc<AtomicBool>,
}

/// Which stream a part serves. The driver gives no id for a stream under capture.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Stream(StreamId),
    /// The unregistered stream on which an announced capture began. It outlives that capture.
    Origin(RawStream),
    /// Any other unregistered stream under capture.
    Tagged(StreamTag),
}

/// A part that serves no more allocations. Graphs that outlive its pool may name its blocks, so
/// its memory stays mapped until a trim or a shortage.
#[derive(Clone)]
pub(crate) struct Released {
    pub pool: PoolId,
    /// Whether its stream was destroyed, while the pool may live on.
    pub is_abandoned: bool,
    memory: PrivatePool,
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
        self.release_parts(id, released.map(|pool| pool.parts).unwrap_or_default(), false);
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

    /// Returns the idle memory of the `chosen` released parts. It waits for the device if there is any.
    pub fn collect_pools(&self, chosen: impl Fn(&Released) -> bool) -> Result<()> {
        self.announcements.review(&self.cache);
        // The graphs of unannounced captures release their pools from the deferred queue.
        self.device().poll_deferred();
        let mut released = lock(&self.pools).released.clone();
        released.retain(chosen);
        self.outlast_pending(|block| released.iter().any(|it| it.pool == block.pool()))?;
        released.iter().try_for_each(|it| it.memory.trim().map(drop))?;
        self.forget_empty_pools();
        Ok(())
    }

    /// The idle bytes that pools hold for streams which have been destroyed.
    pub fn abandoned_pool_bytes(&self) -> usize {
        let pools = lock(&self.pools);
        let abandoned = pools.released.iter().filter(|it| it.is_abandoned);
        abandoned.map(|it| it.memory.stats()).map(|it| it.reserved_bytes - it.allocated_bytes).sum()
    }

    pub fn forget_empty_pools(&self) {
        let is_empty = |it: &mut Released| it.memory.stats().driver_allocations == 0;
        let empty: Vec<_> = lock(&self.pools).released.extract_if(.., is_empty).collect();
        drop(empty);
    }

    fn release_parts(&self, pool: PoolId, parts: Vec<Part>, is_abandoned: bool) {
        for Part { memory, .. } in parts {
            // Its graphs may be running on any stream, and this instance's timeline covers them all.
            memory.disclaim(&self.default_instance);
            lock(&self.pools).released.push(Released { pool, is_abandoned, memory });
        }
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
            Lane::Registered(instance) => (Some(Key::Stream(instance.stream().id())), instance),
            Lane::Unregistered(known, _) => {
                (Some(Key::Stream(known.instance.stream().id())), &self.default_instance)
            }
            Lane::Captured(_) if self.announcements.is_origin(raw) => {
                (Some(Key::Origin(raw)), &self.default_instance)
            }
            Lane::Captured(stream) => (stream.tag()?.map(Key::Tagged), &self.default_instance),
        };
        let find =
            |pool: &Pool| pool.parts.iter().find(|it| key.is_some() && it.key == key).cloned();
        if let Some(part) = find(lock(&self.pools).get(id)?) {
            return Ok(part);
        }
        self.forget_empty_pools();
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
        if let Some(part) = find(pool) {
            return Ok(part);
        }
        let abandoned = pool.parts.extract_if(.., |old| part.has_taken_handle_of(old)).collect();
        pool.parts.push(part.clone());
        drop(pools);
        self.release_parts(id, abandoned, true);
        Ok(part)
    }
}

impl Part {
    /// Whether the stream of `old` must have been destroyed, since another has its handle now.
    fn has_taken_handle_of(&self, old: &Part) -> bool {
        matches!((self.key, old.key), (Some(Key::Stream(_)), Some(Key::Stream(_))))
            && self.raw == old.raw
            && self.raw != RawStream::PER_THREAD_DEFAULT
    }

    pub fn trace_capture(&self, is_open: bool) {
        if self.is_in_capture.swap(is_open, Relaxed) != is_open {
            self.memory.trace_capture(self.instance.stream(), is_open);
        }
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
