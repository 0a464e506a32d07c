//! Putting regions to sleep and waking them, on every device at once.

use std::collections::HashSet;
use std::ffi::{c_char, c_void};
use std::ptr;

use gpu_sleep::Backup;
use gpu_sleep::internal::{Drowsy, Sleeper, make_room, pinned_cache_for};
use gpu_sys::lock::rank;
use gpu_sys::{DevicePtr, ProcessMutex};
use numa_host::PinnedCache;

use crate::device::DeviceState;
use crate::regions::{Bytes, Region};
use crate::status::{Result, Status};
use crate::{events, process};

/// How to sleep. All zeros are the defaults. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct SleepOptions {
    /// Whether the pages outside all regions sleep too, with a backup on the host.
    pub everything: bool,
    /// Whether a backup on the host stays pinned after waking, for the next sleep.
    pub keep_pinned: bool,
    /// Whether no block is backed up this time, whatever its region's backup is.
    pub discard_all: bool,
    /// Blocks that are not backed up this time, by the pointers that were returned for them.
    pub discarded: *const *mut c_void,
    /// How many they are.
    pub discarded_count: usize,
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
struct Entry {
    region: Option<&'static Region>,
    state: &'static DeviceState,
    pinned: PinnedCache,
    sleeper: Sleeper,
}

static ENTRIES: ProcessMutex<rank::Sleep, Vec<Entry>> = ProcessMutex::new();

impl Selection {
    fn each(&self) -> impl Iterator<Item = Option<&'static Region>> {
        self.regions.iter().copied().map(Some).chain(self.has_rest.then_some(None))
    }

    fn has(&self, entry: &Entry) -> bool {
        self.each().any(|region| entry.is_of(region))
    }
}

impl Entry {
    fn is_of(&self, region: Option<&'static Region>) -> bool {
        self.region.map(ptr::from_ref) == region.map(ptr::from_ref)
    }
}

/// Every backup is made before any page is returned, so one that finds no room leaves all awake.
///
/// # Safety
/// Nothing may be queued on that memory until it is awake again.
pub(crate) unsafe fn sleep(
    chosen: &Selection,
    options: &SleepOptions,
    discarded: &HashSet<DevicePtr>,
) -> Result<()> {
    for state in process::opened() {
        // Tensors that were sent to other processes and dropped since need no backup.
        events::reclaim(state.home.ordinal);
        state.framework.review_announcements();
        state.device().hold_off_captures().map(drop).map_err(gpu_sleep::Error::from)?;
    }
    let mut entries = ENTRIES.lock();
    let were_awake =
        Vec::from_iter(chosen.regions.iter().filter(|region| !region.set_asleep(true)));
    let backed_up = add_entries(&mut entries, chosen).and_then(|()| {
        let chosen = entries.iter_mut().filter(|entry| chosen.has(entry));
        // SAFETY: passed on to the caller.
        chosen
            .map(|entry| unsafe { back_up(entry, options, discarded) })
            .collect::<Result<Vec<_>>>()
    });
    let drowsy =
        backed_up.inspect_err(|_| were_awake.iter().for_each(|it| _ = it.set_asleep(false)))?;
    Ok(drowsy.into_iter().flatten().map(Drowsy::fall_asleep).fold(Ok(()), Result::and)?)
}

/// If a device has no room for all that was chosen, nothing wakes.
pub(crate) fn wake(chosen: &Selection) -> Result<()> {
    process::opened().for_each(|state| events::reclaim(state.home.ordinal));
    let mut entries = ENTRIES.lock();
    for state in process::opened() {
        state.framework.poll_deferred_frees();
        let here = entries.iter().filter(|it| chosen.has(it) && ptr::eq(it.state, state));
        make_room(&Vec::from_iter(here.map(|it| &it.sleeper).filter(|it| it.is_asleep())))?;
    }
    for region in chosen.each() {
        entries.iter_mut().filter(|it| it.is_of(region)).try_for_each(|it| it.sleeper.wake())?;
        region.inspect(|region| _ = region.set_asleep(false));
    }
    Ok(())
}

pub(crate) fn release_backups(chosen: &Selection) -> Result<()> {
    let mut entries = ENTRIES.lock();
    Ok(entries
        .iter_mut()
        .filter(|it| chosen.has(it))
        .try_for_each(|it| it.sleeper.release_backup())?)
}

/// Says whether a backup has all those bytes.
pub(crate) fn read_backup(ptr: DevicePtr, dst: &mut [u8]) -> Result<bool> {
    ENTRIES
        .lock()
        .iter()
        .try_fold(false, |is_found, it| Ok(is_found || it.sleeper.read_backup(ptr, dst)?))
}

pub(crate) fn stats(chosen: &Selection) -> Vec<RegionStats> {
    let entries = ENTRIES.lock();
    let describe = |region: Option<&'static Region>| {
        let caches = process::opened().flat_map(|state| match region {
            Some(region) => Vec::from_iter(region.cache_on(state.device())),
            None => state.framework.usual_caches().cloned().collect(),
        });
        let bytes = Vec::from_iter(caches.map(|cache| Bytes::of(&cache)));
        let sleepers = || entries.iter().filter(|it| it.is_of(region)).map(|it| &it.sleeper);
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
fn add_entries(entries: &mut Vec<Entry>, chosen: &Selection) -> Result<()> {
    for (state, region) in
        process::opened().flat_map(|it| chosen.each().map(move |region| (it, region)))
    {
        let cache =
            region.map_or_else(|| Some(state.cache().clone()), |it| it.cache_on(state.device()));
        let mut here = entries.iter().filter(|entry| ptr::eq(entry.state, state));
        let shared = here.clone().next().map(|entry| entry.pinned.clone());
        if let Some(cache) = cache.filter(|_| !here.any(|entry| entry.is_of(region))) {
            let pinned = shared.map_or_else(|| pinned_cache_for(state.device()), Ok)?;
            entries.push(Entry {
                region,
                state,
                sleeper: Sleeper::new(cache, pinned.clone()),
                pinned,
            });
        }
    }
    Ok(())
}

/// It is `None` for a pool that sleeps already.
///
/// # Safety
/// As for `sleep`.
unsafe fn back_up<'a>(
    Entry { region, state, sleeper, .. }: &'a mut Entry,
    options: &SleepOptions,
    discarded: &HashSet<DevicePtr>,
) -> Result<Option<Drowsy<'a>>> {
    let Some(mut drowsy) = sleeper.begin_sleep()? else { return Ok(None) };
    let backup = match region.map_or(Backup::Host, |region| region.backup.clone()) {
        _ if options.discard_all => Backup::None,
        Backup::Host if options.keep_pinned => Backup::KeptPinned,
        backup => backup,
    };
    check_not_shared(state, &drowsy)?;
    state.framework.wait_for_deferred_frees(|_| true)?;
    // SAFETY: passed on to the caller.
    unsafe { drowsy.back_up(&backup, Vec::new(), |ptr| discarded.contains(&ptr)) }?;
    // A handle that was on its way may have been opened meanwhile.
    check_not_shared(state, &drowsy).map(|()| Some(drowsy))
}

fn check_not_shared(state: &DeviceState, drowsy: &Drowsy<'_>) -> Result<()> {
    if state.home.sharing.is_open_elsewhere(&drowsy.pages())? {
        let name = drowsy.cache().name().unwrap_or("the memory outside all regions");
        let why = "cannot sleep while another process has some of it open";
        return Err(Status::InUse.because(format_args!("{name} {why}")));
    }
    Ok(())
}
