//! A framework's pools, their users, and finding the subpool for a stream.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use device_cache::{Buffer, CaptureError};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{Attachment, CaptureId, SegmentSource};
use vramp_pages::Supply;
use vramp_placement::policy::Cutting;

use super::homes::{Home, Kind};
use super::subpool::{Identity, Owner, Role, Subpool};
use super::subpools::Subpools;
use super::{Ask, Caller, Error, Framework, Result};
use crate::internals::INTERNALS;
use crate::pool::GraphPool;

/// Making a subpool takes longer the more there are. So once this many could be taken over but for their
/// work, a pool waits for the device.
const MAX_PENDING_SUBPOOLS: usize = 256;
/// No shortage can release the memory of a pool with a source. So that one also waits once such subpools
/// hold this many bytes.
const MAX_PENDING_OF_SOURCE: u64 = 1 << 30;

/// Names a pool on one device. The framework chooses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolName(pub u64, pub u64);

#[derive(Default)]
pub(super) struct Pools {
    by_name: BTreeMap<PoolName, Pool>,
    pub released: Vec<Released>,
    made_for_captures: u64,
}

#[derive(Default)]
struct Pool {
    users: u64,
    subpools: Subpools,
    lends: bool,
    source: Option<Arc<dyn SegmentSource>>,
    is_unsplit: bool,
    /// The capture that it was made for, if nobody announced that.
    unannounced: Option<CaptureId>,
}

/// A subpool that serves no more allocations. Graphs that outlive its pool may name its blocks, so
/// its memory stays mapped until a trim or a shortage.
pub(super) struct Released {
    pub pool: PoolName,
    /// Set if the pool was made for an unannounced capture. The stream's next one may take it over.
    of_capture_on: Option<Owner>,
    pub memory: GraphPool,
}

/// A graph's count of the pool that was made for it.
struct GraphsUse(Weak<Framework>, PoolName);

impl PoolName {
    /// Stands for the cache itself.
    pub const CACHE: Self = Self(0, 0);
    /// The first half of the names of pools that are made for unannounced captures.
    const RESERVED: u64 = u64::MAX;
}

impl Pools {
    fn get(&mut self, name: PoolName) -> Result<&mut Pool> {
        let unknown = || Error::Invalid(format!("there is no pool ({}, {})", name.0, name.1));
        self.by_name.get_mut(&name).ok_or_else(unknown)
    }

    /// The subpools that have been set aside, and whose idle memory may be released.
    pub fn releasable(&self) -> impl Iterator<Item = &Subpool> {
        self.by_name
            .values()
            .filter(|pool| pool.may_release())
            .flat_map(|pool| pool.subpools.those_set_aside())
    }

    /// The memory of an unannounced capture on this stream whose graph has ended.
    fn take_released(&mut self, owner: &Owner) -> Option<GraphPool> {
        let is_own = |it: &Released| it.of_capture_on.as_ref().is_some_and(|it| it.is(owner));
        Some(self.released.swap_remove(self.released.iter().position(is_own)?).memory)
    }
}

impl Framework {
    /// Makes a pool, or adds a user to the one of this name.
    pub fn retain_pool(&self, name: PoolName) -> Result<()> {
        if name == PoolName::CACHE || name.0 == PoolName::RESERVED {
            return Err(Error::Invalid("no pool can have this id".into()));
        }
        self.pools.lock().by_name.entry(name).or_default().users += 1;
        Ok(())
    }

    /// Takes away a user. After the last, a trim or a shortage may release the pool's memory.
    pub fn release_pool(&self, name: PoolName) -> Result<()> {
        let mut pools = self.pools.lock();
        let pool = pools.get(name)?;
        if pool.users == 1 && self.is_routed_to(name) {
            return Err(Error::InUse("allocations are still routed to the pool"));
        }
        pool.users -= 1;
        let released = (pool.users == 0).then(|| pools.by_name.remove(&name)).flatten();
        drop(pools);
        released.iter().for_each(|pool| self.release_subpools(name, &pool.subpools));
        Ok(())
    }

    /// Zero if there is no such pool.
    pub fn pool_users(&self, name: PoolName) -> u64 {
        self.pools.lock().by_name.get(&name).map_or(0, |pool| pool.users)
    }

    /// Sets whether a request that the cache has to refuse is tried in this pool.
    pub fn set_lending(&self, name: PoolName, lends: bool) -> Result<()> {
        self.pools.lock().get(name).map(|pool| pool.lends = lends)
    }

    /// Makes a pool that has not yet allocated get all its memory from `source`.
    ///
    /// The source is called with no lock held. Its segments are never read, written or joined, and
    /// are given back only after the pool's last user has gone.
    pub fn set_source(&self, name: PoolName, source: Arc<dyn SegmentSource>) -> Result<()> {
        let replaced = self.pools.lock().get(name)?.while_empty()?.source.replace(source.clone());
        drop(replaced);
        Ok(())
    }

    /// Makes a pool that has not yet allocated give each block a whole segment.
    pub fn set_unsplit(&self, name: PoolName) -> Result<()> {
        self.pools.lock().get(name)?.while_empty().map(|pool| pool.is_unsplit = true)
    }

    pub(super) fn lenders(&self) -> Vec<PoolName> {
        self.pools.lock().by_name.iter().filter(|(_, pool)| pool.lends).map(|(&it, _)| it).collect()
    }

    pub(super) fn subpools_of(&self, name: PoolName) -> Result<Vec<Subpool>> {
        self.pools.lock().get(name).map(|pool| pool.subpools.all().cloned().collect())
    }

    pub(super) fn forget_empty_pools(&self) {
        let is_empty = |it: &mut Released| it.memory.stats().driver_allocations == 0;
        let mut pools = self.pools.lock();
        let released = Vec::from_iter(pools.released.extract_if(.., is_empty));
        let set_aside =
            Vec::from_iter(pools.by_name.values_mut().flat_map(|it| it.subpools.take_emptied()));
        drop((pools, released, set_aside));
    }

    /// Notes that a capture is open, whose graph may name any pool's live blocks.
    pub(super) fn note_capture(&self) {
        self.pools.lock().by_name.values_mut().for_each(|pool| pool.subpools.note_capture());
    }

    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub(super) unsafe fn alloc_in(
        &self,
        (name, role): (PoolName, Role),
        ask: Ask<'_>,
        caller: Caller<'_>,
    ) -> Result<Buffer> {
        self.poll_deferred_frees();
        // A broken capture gives no graph.
        let capture = caller.stream().capture_id().unwrap_or_default();
        let subpool = self.subpool_for(name, self.identify(caller, ask.region), capture)?;
        if self.cache.recording_path().is_some() && self.is_routed_to(name) {
            subpool.trace_capture(&self.default_instance, capture.is_some());
        }
        // Only the end of an announced capture is seen, at which its records are dropped.
        let announced = capture.zip(caller.id()).filter(|_| self.device().has_open_capture());
        if let Some((capture, owner)) = announced {
            // SAFETY: passed on to the caller.
            let ordered =
                unsafe { self.captured_frees.take_ordered(capture, (caller.stream(), owner)) };
            // After a failure the blocks stay pending, which only costs memory.
            INTERNALS.pool(&self.cache).group.deferred_frees.release(&ordered.unwrap_or_default());
        }
        // SAFETY: only one stream allocates from a subpool, and the rest is the caller's promise.
        let buffer = unsafe { subpool.alloc(&self.default_instance, (ask, role), capture) }?;
        // A capture of another stream may name the block, although it is freed before that ends.
        if self.device().has_open_capture() {
            subpool.mark_named_by_graph();
        }
        if let Some((capture, owner)) = announced {
            self.captured_frees.note_alloc(capture, buffer.ptr(), owner);
        }
        Ok(buffer)
    }

    /// Serves a capture that nobody announced from a pool of its own, which its graph keeps.
    ///
    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub(super) unsafe fn alloc_unannounced(
        &self,
        ask: Ask<'_>,
        caller: Caller<'_>,
    ) -> Result<(Buffer, PoolName)> {
        let (stream, needs_notice) = (caller.stream(), !self.device().expects_hidden_captures());
        let _notice = needs_notice.then(|| stream.announce_capture()).transpose()?;
        let capture =
            stream.capture()?.ok_or_else(|| Error::Cache(CaptureError::NotCapturing.into()))?;
        let (unannounced, mut pools) = (Some(capture.id()), self.pools.lock());
        let name = match pools.by_name.iter().find(|(_, pool)| pool.unannounced == unannounced) {
            Some((&name, _)) => name,
            None => {
                pools.made_for_captures += 1;
                let name = PoolName(PoolName::RESERVED, pools.made_for_captures);
                // A failure never drops the attachment, and a success not before the capture ends.
                capture.attach(Arc::new(GraphsUse(self.this.clone(), name)))?;
                pools.by_name.insert(name, Pool { users: 1, unannounced, ..Pool::default() });
                name
            }
        };
        drop(pools);
        // SAFETY: passed on to the caller.
        Ok((unsafe { self.alloc_in((name, Role::Own), ask, caller) }?, name))
    }

    fn release_subpools(&self, pool: PoolName, subpools: &Subpools) {
        for subpool in subpools.all() {
            // Its graphs may be running on any stream, and this instance's timeline covers them all.
            subpool.end_reservation(SyncPoint::now(INTERNALS.timeline(&self.default_instance)));
            let Subpool { owner, memory, .. } = subpool.clone();
            let is_for_capture = pool.0 == PoolName::RESERVED && owner.is_unregistered();
            let of_capture_on = is_for_capture.then_some(owner);
            self.pools.lock().released.push(Released { pool, of_capture_on, memory });
        }
    }

    pub(super) fn identify(&self, caller: Caller<'_>, region: Option<&Arc<Home>>) -> Owner {
        let raw = caller.stream().as_raw();
        let identity = match caller {
            Caller::Registered(instance) => Identity::Registered(instance.clone()),
            Caller::Unregistered { instance: Some(it), .. } => {
                Identity::Unregistered(it.stream().id(), Arc::downgrade(it))
            }
            _ if self.announcements.is_origin(raw) => Identity::Origin,
            _ => Identity::Unknown,
        };
        Owner { raw, identity, kind: self.homes.kind_for(region) }
    }

    pub(super) fn subpool_for(
        &self,
        name: PoolName,
        mut owner: Owner,
        capture: Option<CaptureId>,
    ) -> Result<Subpool> {
        let segments = {
            let mut pools = self.pools.lock();
            let pool = pools.get(name)?;
            if pool.source.is_some() || pool.is_unsplit {
                owner.kind = Kind::Usual;
            }
            if let Some(subpool) = pool.subpools.find(&owner, capture) {
                return Ok(subpool);
            }
            pool.segments_for(&owner)
        };
        if owner.is_unregistered()
            && let Some(subpool) = self.take_over_subpool(name, &owner, capture)?
        {
            self.owners.lock().insert(subpool.id().get(), (name, owner.raw));
            return Ok(subpool);
        }
        self.forget_empty_pools();
        // This also lets the graphs that have ended release their pools.
        let known = self.caches().into_iter().flat_map(|cache| cache.private_pools());
        let known = BTreeSet::from_iter(known.map(|it| it.id.get()));
        let parent = if let Kind::Region(home) = &owner.kind { &home.cache } else { &self.cache };
        let inherited =
            (name.0 == PoolName::RESERVED).then(|| self.pools.lock().take_released(&owner));
        let memory =
            inherited.flatten().map_or_else(|| GraphPool::with_segments(parent, segments), Ok)?;
        let (new, newest) = (Subpool::new(owner, memory), known.last().copied());
        let mut owners = self.owners.lock();
        // Another thread may have added one since the list was made.
        owners.retain(|id, _| known.contains(id) || Some(*id) > newest);
        owners.insert(new.id().get(), (name, new.owner.raw));
        drop(owners);

        let mut pools = self.pools.lock();
        let subpools = &mut pools.get(name)?.subpools;
        Ok(subpools.find(&new.owner, capture).unwrap_or_else(|| subpools.add(new.clone())))
    }

    /// Finds an unregistered stream a subpool that an earlier one has left. Only a wait for the whole
    /// device shows that the work on those is over, so it waits only when they have piled up.
    fn take_over_subpool(
        &self,
        name: PoolName,
        owner: &Owner,
        capture: Option<CaptureId>,
    ) -> Result<Option<Subpool>> {
        let (cache, mut pools) = (INTERNALS.pool(&self.cache), self.pools.lock());
        let pool = pools.get(name)?;
        if !pool.subpools.note_arrival(owner) {
            return Ok(pool.subpools.take_over(owner));
        }
        let may_release = pool.may_release();
        pool.subpools.set_aside_others(&self.all_streams, may_release);
        let pending = Vec::from_iter(pool.subpools.pending().map(Subpool::idle_bytes));
        drop(pools);
        let stuck: u64 = if may_release { 0 } else { pending.iter().sum() };
        let may_wait = capture.is_none() && !self.device().has_open_capture();
        if may_wait
            && (pending.len() >= MAX_PENDING_SUBPOOLS
                || stuck > 0 && stuck > cache.room()?.min(MAX_PENDING_OF_SOURCE))
        {
            cache.wait_for(std::slice::from_ref(&self.all_streams), cache.deadline())?;
        }
        Ok(self.pools.lock().get(name)?.subpools.take_over(owner))
    }
}

impl Pool {
    /// A source may count on getting nothing back while its pool lives.
    fn may_release(&self) -> bool {
        self.source.is_none()
    }

    fn while_empty(&mut self) -> Result<&mut Self> {
        let in_use = Error::InUse("the pool has allocated already");
        let is_empty = self.subpools.all().next().is_none();
        is_empty.then_some(self).ok_or(in_use)
    }

    /// How a new subpool gets and cuts its memory, unless as the cache does.
    fn segments_for(&self, owner: &Owner) -> Option<(Supply, Cutting)> {
        let supply = self.source.clone().map_or(Supply::Plain, Supply::Source);
        let cutting = if self.is_unsplit { Cutting::TightUpTo(0) } else { Cutting::AsPyTorch };
        let is_plain = matches!(owner.kind, Kind::Plain(_));
        (self.source.is_some() || self.is_unsplit || is_plain).then_some((supply, cutting))
    }
}

impl Attachment for GraphsUse {}

impl Drop for GraphsUse {
    fn drop(&mut self) {
        if let Some(framework) = self.0.upgrade().filter(|it| it.cache.check_not_forked().is_ok()) {
            // It fails only if the caller has released this pool, which is not theirs.
            let _ = framework.release_pool(self.1);
        }
    }
}
