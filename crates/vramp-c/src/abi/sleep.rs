use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};

use gpu_sleep::Backup;

use super::{address, read_sized, required, slice_of};
use crate::process::check_not_forked;
use crate::regions::{self, Region};
use crate::sleep::{self, Plan, RegionStats, Selection};
use crate::status::{Result, Status, guarded};

/// A region that exists keeps its backup, and a new one has it on the host.
pub const VRAMP_BACKUP_DEFAULT: c_int = 0;
/// The bytes go to host memory on the device's NUMA node.
pub const VRAMP_BACKUP_HOST: c_int = 1;
/// They go to a file with no name.
pub const VRAMP_BACKUP_FILE: c_int = 2;
/// They are lost, and the blocks hold zeros afterwards.
pub const VRAMP_BACKUP_NONE: c_int = 3;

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
    /// The tags of regions that are not backed up this time.
    pub discarded_tags: *const *const c_char,
    /// How many those are.
    pub discarded_tag_count: usize,
}

/// Is shown one region, which is valid during the call.
pub type RegionVisitor =
    Option<unsafe extern "C" fn(data: *mut c_void, region: *const RegionStats)>;

/// Makes a region: memory that can be put to sleep, on every device that allocates in it. If it exists
/// with the same backup, this does nothing. `folder` is where `VRAMP_BACKUP_FILE` makes its file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_create(
    tag: *const c_char,
    backup: c_int,
    folder: *const c_char,
) -> Status {
    guarded(|| {
        check_not_forked()?;
        // SAFETY: the caller passes C strings.
        let (tag, folder) = unsafe { (required(text(tag))?, text(folder)) };
        let backup = match backup {
            VRAMP_BACKUP_DEFAULT => None,
            VRAMP_BACKUP_HOST => Some(Backup::Host),
            VRAMP_BACKUP_FILE => Some(Backup::File(existing_folder(required(folder)?)?)),
            VRAMP_BACKUP_NONE => Some(Backup::None),
            _ => return Err(Status::InvalidArgument.because("there is no such kind of backup")),
        };
        regions::create(tag, backup)
    })
}

/// Makes the calling thread allocate in that region until `vramp_region_leave`, or with null in none.
/// That covers what it gets of pools, unless they have a source or are unsplit. Entries nest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_enter(tag: *const c_char) -> Status {
    // SAFETY: the caller passes a C string.
    guarded(|| unsafe { region_of(tag) }.map(regions::enter))
}

/// Ends the calling thread's latest entry.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_leave() -> Status {
    guarded(regions::leave)
}

/// Sets the region of all threads that have entered none. Null stands for no region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_set_default(tag: *const c_char) -> Status {
    // SAFETY: the caller passes a C string.
    guarded(|| unsafe { region_of(tag) }.map(regions::set_default))
}

/// The tag of the region that the calling thread allocates in, or null. It stays valid.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_current() -> *const c_char {
    regions::current().map_or(std::ptr::null(), |it| it.tag.as_ptr())
}

/// Waits for the devices, backs up the live blocks of the `count` regions, or with none of all regions,
/// and returns their pages to the driver. `options` may be null, and otherwise has `size` bytes.
///
/// Until they wake, their blocks may be freed but no work may touch them, and allocating in them fails.
/// If a backup finds no room, a capture is open or another process has their memory open, nothing sleeps.
/// A process that got pages through `vramp_export_pages` cannot be seen, and keeps the old ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_sleep(
    tags: *const *const c_char,
    count: usize,
    options: *const SleepOptions,
    size: usize,
) -> Status {
    // SAFETY: the caller passes those, for which zeros are valid too, and leaves the memory alone.
    guarded(|| unsafe {
        let options = read_sized(options, size);
        let chosen = Selection { has_rest: options.everything, ..select(tags, count)? };
        if chosen.regions.is_empty() && !chosen.has_rest {
            let message =
                "there is no region to put to sleep: allocate in one, or ask for everything";
            return Err(Status::InvalidArgument.because(message));
        }
        let blocks = slice_of(options.discarded, options.discarded_count)?;
        let plan = Plan {
            keeps_pinned: options.keep_pinned,
            discards_all: options.discard_all,
            discarded_regions: regions_of(options.discarded_tags, options.discarded_tag_count)?,
            discarded_blocks: HashSet::from_iter(blocks.iter().map(|&it| address(it))),
        };
        sleep::sleep(&chosen, &plan)
    })
}

/// Gives the `count` regions, or with none all that sleeps, their memory and their bytes back, at the old
/// addresses. If a device has no room even after a trim, the message says how much is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_wake(tags: *const *const c_char, count: usize) -> Status {
    // SAFETY: the caller passes that many.
    guarded(|| sleep::wake(&unsafe { select(tags, count) }?))
}

/// Gives the host back the backups that were kept pinned: now, or on waking for regions that sleep. The
/// tags are as for `vramp_wake`. It waits for the devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_release_backups(tags: *const *const c_char, count: usize) -> Status {
    // SAFETY: the caller passes that many.
    guarded(|| sleep::release_backups(&unsafe { select(tags, count) }?))
}

/// Copies `size` sleeping bytes from `ptr` on to the host's `dst`, out of their backup. It fails with
/// `VRAMP_STATUS_UNKNOWN_POINTER` if they are awake or have none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_read_backup(
    ptr: *const c_void,
    size: usize,
    dst: *mut c_void,
) -> Status {
    guarded(|| {
        check_not_forked()?;
        let dst = required(std::ptr::NonNull::new(dst))?.cast();
        // SAFETY: the caller has that many bytes there.
        let dst = unsafe { std::ptr::NonNull::slice_from_raw_parts(dst, size).as_mut() };
        let absent = || Status::UnknownPointer.because("those bytes are in no backup");
        sleep::read_backup(address(ptr), dst)?.then_some(()).ok_or_else(absent)
    })
}

/// Shows each region in the order of their making, and then the memory outside them, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_visit_regions(visit: RegionVisitor, data: *mut c_void) -> Status {
    // SAFETY: no tag is read, and the caller vouches for the visitor.
    guarded(|| unsafe {
        let (visit, all) = (required(visit)?, select(std::ptr::null(), 0)?);
        sleep::stats(&all).iter().for_each(|region| visit(data, region));
        Ok(())
    })
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: passed on to the caller.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// As for `text`.
unsafe fn region_of(tag: *const c_char) -> Result<Option<&'static Region>> {
    check_not_forked()?;
    // SAFETY: passed on to the caller.
    unsafe { text(tag) }.map(regions::find).transpose()
}

/// Those regions, or with none all memory.
///
/// # Safety
/// `tags` must be `count` C strings.
unsafe fn select(tags: *const *const c_char, count: usize) -> Result<Selection> {
    check_not_forked()?;
    // SAFETY: passed on to the caller.
    let named = unsafe { regions_of(tags, count) }?;
    Ok(Selection { regions: if count == 0 { regions::all() } else { named }, has_rest: count == 0 })
}

/// # Safety
/// As for `select`.
unsafe fn regions_of(tags: *const *const c_char, count: usize) -> Result<Vec<&'static Region>> {
    // SAFETY: passed on to the caller.
    unsafe { slice_of(tags, count)?.iter().map(|&tag| required(region_of(tag)?)).collect() }
}

/// It is made absolute, since the program may change its working folder before it sleeps.
fn existing_folder(folder: &CStr) -> Result<PathBuf> {
    let absolute =
        path::absolute(OsStr::from_bytes(folder.to_bytes())).ok().filter(|it| it.is_dir());
    absolute.ok_or_else(|| {
        Status::InvalidArgument.because(format_args!("{folder:?} is no folder to keep a backup in"))
    })
}
