//! A pool that owns its buffers, so that safe code cannot use them while they sleep.

use device_cache::DeviceCache;
use device_cache::graphs::internal::Reach;

use crate::backup::Backup;
use crate::contents::Contents;
use crate::error::{Error, Result};
use crate::host::pinned_cache_for;
use crate::sleeper::Sleeper;

/// Memory that can sleep, and the value `T` that owns its buffers.
///
/// It covers a pool, and the graph pools that are made from its [`cache`](Self::cache). If it is dropped
/// asleep, that pool refuses requests for good, and graphs that use it refuse to launch.
pub struct Region<T> {
    /// First, so that the buffers are freed before the backup is.
    contents: T,
    backup: Backup,
    sleeper: Sleeper,
}

impl<T: Contents> Region<T> {
    /// A new [named pool](DeviceCache::create_pool) with the settings of `cache`. It has no buffers yet, so
    /// `contents` is usually empty.
    pub fn new(cache: &DeviceCache, name: &str, contents: T) -> Result<Self> {
        Self::of_whole(&cache.create_region(name)?, contents)
    }

    /// All of a cache or a named pool that exists already.
    pub fn of_whole(cache: &DeviceCache, contents: T) -> Result<Self> {
        let sleeper = Sleeper::new(cache.clone(), pinned_cache_for(cache.device())?);
        Ok(Self { contents, backup: Backup::default(), sleeper })
    }

    /// The pool, to make instances and graph pools from. It refuses requests while it sleeps.
    pub fn cache(&self) -> &DeviceCache {
        self.sleeper.cache()
    }

    /// Its buffers, unless it sleeps.
    pub fn contents(&self) -> Result<&T> {
        if self.is_asleep() { Err(Error::Asleep) } else { Ok(&self.contents) }
    }

    /// The same, to change.
    pub fn contents_mut(&mut self) -> Result<&mut T> {
        if self.is_asleep() { Err(Error::Asleep) } else { Ok(&mut self.contents) }
    }

    /// Drops its contents for others, also while it sleeps.
    pub fn set_contents(&mut self, contents: T) {
        self.contents = contents;
    }

    /// Chooses where the next sleeps keep the bytes.
    pub fn set_backup(&mut self, backup: Backup) {
        self.backup = backup;
    }

    /// Whether it sleeps.
    pub fn is_asleep(&self) -> bool {
        self.sleeper.is_asleep()
    }

    /// The bytes that it holds of the host's memory or its disk.
    pub fn backup_bytes(&self) -> u64 {
        self.sleeper.backup_bytes()
    }

    /// Waits for the device, backs up the live buffers, and returns every page to the driver. It does
    /// nothing if the region sleeps already.
    ///
    /// Each live buffer must be among the contents, or have been dropped and be kept by graphs alone.
    /// After an error the region is still awake, unless the driver has refused to take back a page.
    /// Then it sleeps, and another call tries that page again.
    pub fn sleep(&mut self) -> Result<()> {
        let check = |reach: &Reach| match reach {
            Reach { stray_bytes: bytes @ 1.., .. } => Err(Error::StrayBuffers { bytes: *bytes }),
            Reach { has_unseen_graph: true, .. } => Err(Error::UnseenGraph),
            _ => Ok(()),
        };
        // SAFETY: the check leaves only the contents, which are out of reach from now on.
        unsafe { self.sleep_if(check) }
    }

    /// As [`sleep`](Self::sleep), for a program that has buffers elsewhere, raw blocks, or graphs that it
    /// launches itself.
    ///
    /// # Safety
    /// From this call until the region is awake again, nothing may be queued on its memory. Other devices'
    /// work on buffers that are not among the contents must have finished.
    pub unsafe fn sleep_unchecked(&mut self) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.sleep_if(|_| Ok(())) }
    }

    /// Maps new pages at all the old addresses and fills them, trimming the cache's pools if room is short.
    /// It does nothing if the region is awake. After an error the region is still asleep, and whole.
    pub fn wake(&mut self) -> Result<()> {
        self.sleeper.wake()
    }

    /// Gives the host back a backup that was [kept pinned](Backup::KeptPinned), now or else on waking. It
    /// waits for all work on the device.
    pub fn release_backup(&mut self) -> Result<()> {
        self.sleeper.release_backup()
    }

    /// # Safety
    /// If `check` passes, nothing but the contents and the barred graphs may reach the memory.
    unsafe fn sleep_if(&mut self, check: impl FnOnce(&Reach) -> Result<()>) -> Result<()> {
        let Some(mut drowsy) = self.sleeper.begin_sleep()? else { return Ok(()) };
        let mut shown = Vec::new();
        self.contents.show(&mut shown);
        let reach = drowsy.bar_graphs(&shown);
        check(&reach)?;
        // SAFETY: passed on to the caller.
        let backed_up = unsafe { drowsy.back_up(&self.backup, reach.work, |_| false) }?;
        backed_up.check_not_shared().and_then(|()| backed_up.fall_asleep())
    }
}

/// It leaves out the contents, whose own `Debug` could read them.
impl<T> std::fmt::Debug for Region<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Region").field(&self.sleeper).field(&self.backup).finish()
    }
}
