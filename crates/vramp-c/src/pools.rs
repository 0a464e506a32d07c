//! Pools that a framework names and counts.
//!
//! Its waits and launches cannot be seen. So a pool has a *part* for each stream, and a freed block
//! is reused only there, which needs no order but the stream's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use device_cache::Buffer;
use device_cache::graphs::PrivatePool;
use gpu_sys::{Attachment, CaptureId, Stream};

use crate::memory::Memory;
use crate::parts::{Identity, Owner, Part};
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

/// A part that serves no more allocations. Graphs that outlive its pool may name its blocks, so
/// its memory stays mapped until a trim or a shortage.
#[derive(Clone)]
pub(crate) struct Released {
    pub pool: PoolId,
    /// Whether its stream was destroyed, while the pool may live on.
    pub is_abandoned: bool,
    /// Set if the pool was made for an unannounced capture. The stream's next one may take it over.
    of_capture_on: Option<Owner>,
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

    /// The memory of an unannounced capture on this stream whose graph has ended.
    fn take_released(&mut self, owner: &Owner) -> Option<PrivatePool> {
        let is_own = |it: &Released| it.of_capture_on.as_ref().is_some_and(|it| it.is(owner));
        Some(self.released.swap_remove(self.released.iter().position(is_own)?).memory)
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
        self.announcements.review(self.device());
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
        for Part { owner, memory, .. } in parts {
            // Its graphs may be running on any stream, and this instance's timeline covers them all.
            memory.disclaim(&self.default_instance);
            let is_unregistered = matches!(owner.identity, Identity::Unregistered(..));
            let of_capture_on =
                (pool.first == PoolId::RESERVED && is_unregistered).then_some(owner);
            lock(&self.pools).released.push(Released { pool, is_abandoned, of_capture_on, memory });
        }
    }

    /// Notes that a capture is open, whose graph may name any pool's live blocks.
    pub fn note_capture(&self) {
        let pools = lock(&self.pools);
        pools.by_id.values().flat_map(|pool| &pool.parts).for_each(Part::note_capture);
    }

    pub fn alloc_in(&self, id: PoolId, len: usize, lane: &Lane) -> Result<Buffer> {
        self.recycle_finished();
        // A broken capture gives no graph.
        let capture = lane.stream().capture_id().unwrap_or_default();
        let part = self.part_for(id, self.owner_of(lane), capture)?;
        part.note_allocation(capture);
        if self.is_recorded && self.routes.lead_to(id) {
            part.trace_capture(&self.default_instance, capture.is_some());
        }
        // SAFETY: only one stream allocates from a part, and a block that others use is dropped
        // after their work. The part keeps its claim until the pool's last launch is queued.
        Ok(unsafe { part.memory.alloc_unordered(part.instance(&self.default_instance), len) }?)
    }

    /// Serves a capture that nobody announced from a pool of its own, which its graph keeps.
    pub fn alloc_unannounced(
        &self,
        len: usize,
        lane: &Lane,
        stream: &Stream,
    ) -> Result<(Buffer, PoolId)> {
        let needs_notice = !self.device().expects_hidden_captures();
        let _notice = needs_notice.then(|| stream.announce_capture()).transpose()?;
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

    fn owner_of(&self, lane: &Lane) -> Owner {
        let raw = lane.stream().as_raw();
        let identity = match lane {
            Lane::Registered(instance) => Identity::Registered(instance.clone()),
            Lane::Unregistered(known, _) | Lane::Captured(Some(known), _) => {
                Identity::Unregistered(
                    known.instance.stream().id(),
                    Arc::downgrade(&known.instance),
                )
            }
            Lane::Captured(None, _) if self.announcements.is_origin(raw) => Identity::Origin,
            Lane::Captured(None, _) => Identity::Unknown,
        };
        Owner { raw, identity }
    }

    fn part_for(&self, id: PoolId, owner: Owner, capture: Option<CaptureId>) -> Result<Part> {
        if let Some(part) = lock(&self.pools).get(id)?.part_for(&owner, capture) {
            return Ok(part);
        }
        self.forget_empty_pools();
        // This also lets the graphs that have ended release their pools.
        let known: Vec<_> = self.cache.private_pools().iter().map(|it| it.id).collect();
        let inherited =
            (id.first == PoolId::RESERVED).then(|| lock(&self.pools).take_released(&owner));
        let part = Part::new(
            owner,
            inherited.flatten().map_or_else(|| PrivatePool::new(&self.cache), Ok)?,
        );
        let newest = known.iter().max().copied();
        self.books.with(|books| {
            // Another thread may have added one since the list was made.
            books.parts.retain(|part, _| known.contains(part) || Some(*part) > newest);
            books.parts.insert(part.id, (id, part.owner.raw));
        });
        let mut pools = lock(&self.pools);
        let pool = pools.get(id)?;
        if let Some(part) = pool.part_for(&part.owner, capture) {
            return Ok(part);
        }
        let is_abandoned =
            |old: &mut Part| old.owner.has_lost_handle_to(&part.owner) && !old.is_named_by_graph();
        let abandoned = pool.parts.extract_if(.., is_abandoned).collect();
        pool.parts.push(part.clone());
        drop(pools);
        self.release_parts(id, abandoned, true);
        Ok(part)
    }
}

impl Pool {
    /// The stream's own part or, in a capture, one that a destroyed stream with its handle has left.
    fn part_for(&mut self, owner: &Owner, capture: Option<CaptureId>) -> Option<Part> {
        if let Some(own) = self.parts.iter().find(|part| part.owner.is(owner)) {
            return Some(own.clone());
        }
        let capture = capture?;
        let left = self
            .parts
            .iter_mut()
            .find(|it| it.owner.has_lost_handle_to(owner) && it.is_free_for(capture))?;
        left.owner = owner.clone();
        Some(left.clone())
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
