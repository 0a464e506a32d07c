//! Putting regions to sleep and waking them, on every device at once.

use std::collections::HashSet;
use std::ffi::c_char;
use std::ptr;

use gpu_sleep::Backup;
use gpu_sleep::internal::{BackedUp, Sleeper, make_room, pinned_cache_for};
use gpu_sys::lock::rank;
use gpu_sys::{DevicePtr, ProcessMutex};
use numa_host::PinnedCache;

use crate::device::DeviceState;
use crate::regions::{Bytes, Region};
use crate::status::Result;
use crate::{events, process};

/// How one sleep differs from its regions' settings.
pub(crate) struct Plan {
    pub keeps_pinned: bool,
    pub discards_all: bool,
    pub discarded_regions: Vec<&'static Region>,
    pub discarded_blocks: HashSet<DevicePtr>,
}

/// A region's figures, summed over the devices. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct RegionStats {
    /// Its tag, or null for the memory outside all regions.
    pub tag: *const c_char,
    /// Whether it sleeps.
    pub is_asleep: bool,
    /// The bytes that its live blocks occupy, asleep or not.
    pub allocated_bytes: u64,
    /// The device memory that it holds.
    pub reserved_bytes: u64,
    /// The device memory that waking needs.
    pub sleeping_bytes: u64,
    /// What its backup holds of the host's memory or the disk.
    pub backup_bytes: u64,
}

/// The regions that a call names.
pub(crate) struct Selection {
    pub regions: Vec<&'static Region>,
    /// Whether it also names the memory outside all regions.
    pub has_rest: bool,
}

/// The pool that one region, or the rest, has on one device.
struct Pool {
    region: Option<&'static Region>,
    state: &'static DeviceState,
    pinned: PinnedCache,
    sleeper: Sleeper,
}

static POOLS: ProcessMutex<rank::Sleep, Vec<Pool>> = ProcessMutex::new();

impl Selection {
    fn each(&self) -> impl Iterator<Item = Option<&'static Region>> {
        self.regions.iter().copied().map(Some).chain(self.has_rest.then_some(None))
    }

    fn has(&self, pool: &Pool) -> bool {
        self.each().any(|region| pool.is_of(region))
    }
}

impl Pool {
    fn is_of(&self, region: Option<&'static Region>) -> bool {
        self.region.map(ptr::from_ref) == region.map(ptr::from_ref)
    }
}

/// Every backup is made before any page is returned, so one that finds no room leaves all awake.
///
/// # Safety
/// Nothing may be queued on that memory until it is awake again.
pub(crate) unsafe fn sleep(chosen: &Selection, plan: &Plan) -> Result<()> {
    for state in process::opened() {
        // Tensors that were sent to other processes and dropped since need no backup.
        events::reclaim(state.home.ordinal);
        state.framework.review_announcements();
        state.device().hold_off_captures().map(drop).map_err(gpu_sleep::Error::from)?;
    }
    let mut pools = POOLS.lock();
    let were_awake =
        Vec::from_iter(chosen.regions.iter().filter(|region| !region.swap_asleep(true)));
    // SAFETY: passed on to the caller.
    let backed_up = unsafe { back_up(&mut pools, chosen, plan) }
        .inspect_err(|_| were_awake.iter().for_each(|it| _ = it.swap_asleep(false)))?;
    backed_up.into_iter().map(BackedUp::fall_asleep).fold(Ok(()), Result::and)?;
    // Plain memory cannot sleep, but what is idle of it can go.
    let states = process::opened().filter(|_| chosen.has_rest);
    Ok(states.filter_map(|it| it.framework.plain_cache()).try_for_each(|it| it.trim().map(drop))?)
}

/// A device that has too little room for all that was chosen is found before anything wakes. After any
/// other failure, the regions before the one that failed are awake.
pub(crate) fn wake(chosen: &Selection) -> Result<()> {
    process::opened().for_each(|state| events::reclaim(state.home.ordinal));
    let mut pools = POOLS.lock();
    for state in process::opened() {
        let here = pools.iter().filter(|it| chosen.has(it) && ptr::eq(it.state, state));
        make_room(&Vec::from_iter(here.map(|it| it.sleeper.cache())))?;
    }
    for region in chosen.each() {
        pools.iter_mut().filter(|it| it.is_of(region)).try_for_each(|it| it.sleeper.wake())?;
        region.inspect(|region| _ = region.swap_asleep(false));
    }
    Ok(())
}

pub(crate) fn release_backups(chosen: &Selection) -> Result<()> {
    let mut pools = POOLS.lock();
    Ok(pools
        .iter_mut()
        .filter(|it| chosen.has(it))
        .try_for_each(|it| it.sleeper.release_backup())?)
}

/// Says whether a backup has all those bytes.
pub(crate) fn read_backup(ptr: DevicePtr, dst: &mut [u8]) -> Result<bool> {
    POOLS
        .lock()
        .iter()
        .try_fold(false, |is_found, it| Ok(is_found || it.sleeper.read_backup(ptr, dst)?))
}

pub(crate) fn stats(chosen: &Selection) -> Vec<RegionStats> {
    let pools = POOLS.lock();
    let describe = |region: Option<&'static Region>| {
        let caches = process::opened().flat_map(|state| match region {
            Some(region) => Vec::from_iter(region.cache_on(state.device())),
            None => state.framework.usual_caches().cloned().collect(),
        });
        let bytes = Vec::from_iter(caches.map(|cache| Bytes::of(&cache)));
        let sleepers = || pools.iter().filter(|it| it.is_of(region)).map(|it| &it.sleeper);
        RegionStats {
            tag: region.map_or(ptr::null(), |region| region.tag.as_ptr()),
            is_asleep: region.is_some_and(Region::is_asleep) || sleepers().any(Sleeper::is_asleep),
            allocated_bytes: bytes.iter().map(|it| it.allocated).sum(),
            reserved_bytes: bytes.iter().map(|it| it.reserved).sum(),
            sleeping_bytes: bytes.iter().map(|it| it.sleeping).sum(),
            backup_bytes: sleepers().map(Sleeper::backup_bytes).sum(),
        }
    };
    chosen.each().map(describe).collect()
}

/// Adds the pools that have been made since the last sleep.
fn add_pools(pools: &mut Vec<Pool>, chosen: &Selection) -> Result<()> {
    for (state, region) in
        process::opened().flat_map(|it| chosen.each().map(move |region| (it, region)))
    {
        let cache =
            region.map_or_else(|| Some(state.cache().clone()), |it| it.cache_on(state.device()));
        let mut here = pools.iter().filter(|pool| ptr::eq(pool.state, state));
        let shared = here.clone().next().map(|pool| pool.pinned.clone());
        if let Some(cache) = cache.filter(|_| !here.any(|pool| pool.is_of(region))) {
            let pinned = shared.map_or_else(|| pinned_cache_for(state.device()), Ok)?;
            pools.push(Pool {
                region,
                state,
                sleeper: Sleeper::new(cache, pinned.clone()),
                pinned,
            });
        }
    }
    Ok(())
}

/// Those of the chosen pools that were awake.
///
/// # Safety
/// As for `sleep`.
unsafe fn back_up<'a>(
    pools: &'a mut Vec<Pool>,
    chosen: &Selection,
    plan: &Plan,
) -> Result<Vec<BackedUp<'a>>> {
    add_pools(pools, chosen)?;
    let mut all = Vec::new();
    for pool in pools.iter_mut().filter(|pool| chosen.has(pool)) {
        let backup = match pool.region.map_or(Backup::Host, |region| region.backup.clone()) {
            _ if plan.discards_all => Backup::None,
            _ if plan.discarded_regions.iter().any(|&it| pool.is_of(Some(it))) => Backup::None,
            Backup::Host if plan.keeps_pinned => Backup::KeptPinned,
            backup => backup,
        };
        let Some(drowsy) = pool.sleeper.begin_sleep()? else { continue };
        let is_discarded = |ptr| plan.discarded_blocks.contains(&ptr);
        // SAFETY: passed on to the caller.
        all.push(unsafe { drowsy.back_up(&backup, Vec::new(), is_discarded) }?);
    }
    all.iter().try_for_each(BackedUp::check_not_shared)?;
    Ok(all)
}
