//! The steps by which one pool and its graph pools go to sleep and wake.

use std::sync::Arc;
use std::time::Duration;

use device_cache::graphs::internal::{BarredGraphs, Pool, Reach};
use device_cache::{Buffer, DeviceCache};
use gpu_sys::DevicePtr;
use gpu_sys::sync::SyncPoint;
use numa_host::PinnedCache;

use crate::backup::{Backup, Saved};
use crate::error::{Error, Result};
use crate::host::HostBackup;
use crate::internals::INTERNALS;
use crate::tables::Tables;
use crate::waking;

/// Whether a pool sleeps, and its backup. If this is dropped while it does, it sleeps for good.
pub struct Sleeper {
    cache: DeviceCache,
    pinned: PinnedCache,
    /// Set while it sleeps.
    sleep: Option<Sleep>,
    barred: Option<BarredGraphs>,
    /// The pinned memory of an earlier sleep.
    kept: HostBackup,
}

struct Sleep {
    saved: Saved,
    keeps_backup: bool,
}

/// A pool that refuses requests, and still has its pages. Dropping this makes it serve again.
#[derive(Debug)]
pub struct Drowsy<'a>(&'a mut Sleeper);

/// The same, once it has its backup.
#[derive(Debug)]
pub struct BackedUp<'a>(Drowsy<'a>);

impl Sleeper {
    /// For the pool of `cache`, which is awake.
    pub fn new(cache: DeviceCache, pinned: PinnedCache) -> Self {
        Self { cache, pinned, sleep: None, barred: None, kept: HostBackup::default() }
    }

    /// That pool.
    pub fn cache(&self) -> &DeviceCache {
        &self.cache
    }

    /// Whether it sleeps.
    pub fn is_asleep(&self) -> bool {
        self.sleep.is_some()
    }

    /// The bytes that it holds of the host's memory or its disk.
    pub fn backup_bytes(&self) -> u64 {
        self.kept.bytes() + self.sleep.as_ref().map_or(0, |it| it.saved.bytes())
    }

    /// Waits for the device, and makes the pool refuse requests. It is `None` if the pool sleeps already,
    /// and then only tries again the pages that the driver had refused to take.
    pub fn begin_sleep(&mut self) -> Result<Option<Drowsy<'_>>> {
        self.cache.check_not_forked()?;
        if self.is_asleep() && Tables::of(&self.cache).held_bytes() == 0 {
            return Ok(None);
        }
        // This fails during a capture. It also ends dropped graphs, and the copies of a wake that failed.
        self.cache.device().synchronize()?;
        if self.is_asleep() {
            return Tables::of(&self.cache).return_pages().map(|()| None);
        }
        self.pool().refuse_requests()?;
        Ok(Some(Drowsy(self)))
    }

    /// Gets pages at the old addresses, and fills them. After a failure it is still asleep.
    pub fn wake(&mut self) -> Result<()> {
        self.cache.check_not_forked()?;
        let Some(Sleep { saved, .. }) = &self.sleep else { return Ok(()) };
        // Among the device's deferred releases may be a half-made mapping at one of the addresses.
        self.cache.device().poll_deferred();
        waking::make_room(&[&self.cache])?;
        let (tables, stream) = (Tables::of(&self.cache), self.cache.device().new_stream()?);
        // SAFETY: the pool serves nobody, and the tables keep the pages.
        let restore = || unsafe { waking::restore(&tables, saved, &self.pinned, &stream) };
        let restored = tables.with_copies(&stream, restore)?;
        if !matches!(restored, Ok(true)) {
            // Pages that cannot be returned now are tried again by the next sleep, or used by the next wake.
            restored.and(tables.return_pages())?;
            return Err(waking::refusal(&self.cache));
        }
        self.pool().trace_sleep(false);
        self.serve_again();
        match self.sleep.take() {
            Some(Sleep { saved, keeps_backup: true }) => self.kept = saved.host,
            Some(Sleep { mut saved, .. }) if saved.host.is_pinned() => {
                warn_if_failed(saved.host.release())
            }
            Some(Sleep { saved, .. }) if saved.host.bytes() > 0 => saved.host.release_soon(),
            _ => {}
        }
        Ok(())
    }

    /// Gives the host back all pinned memory. A backup that the pool sleeps in is unpinned, and goes on waking.
    pub fn release_backup(&mut self) -> Result<()> {
        self.cache.check_not_forked()?;
        if let Some(sleep) = &mut self.sleep {
            sleep.keeps_backup = false;
            sleep.saved.host.unpin()?;
        }
        self.kept.release()?;
        Ok(self.pinned.trim().map(drop)?)
    }

    /// Fills `dst` with the saved bytes from `ptr` on. Says whether it sleeps, and has all of them.
    pub fn read_backup(&self, ptr: DevicePtr, dst: &mut [u8]) -> Result<bool> {
        self.sleep.as_ref().map_or(Ok(false), |sleep| sleep.saved.read(ptr, dst))
    }

    fn pool(&self) -> &Arc<Pool> {
        INTERNALS.pool(&self.cache)
    }

    /// The bars go first. Once the pool serves, another sleeper of it may set its own.
    fn serve_again(&mut self) {
        self.barred.take().into_iter().for_each(BarredGraphs::lift);
        self.pool().serve_requests();
    }
}

impl<'a> Drowsy<'a> {
    /// Makes the graphs that use the pool refuse to launch until it is awake, and says what could still
    /// reach it. No buffer may be among `shown` twice.
    pub fn bar_graphs(&mut self, shown: &[&Buffer]) -> Reach {
        let (barred, reach) = BarredGraphs::bar(self.0.pool(), shown);
        self.0.barred = Some(barred);
        reach
    }

    /// Waits for the device and for `work`, and copies each live block that is not `discarded`.
    ///
    /// # Safety
    /// From now until the pool is awake again, nothing may be queued on its memory.
    pub unsafe fn back_up(
        self,
        backup: &Backup,
        work: Vec<SyncPoint>,
        discarded: impl Fn(DevicePtr) -> bool,
    ) -> Result<BackedUp<'a>> {
        self.check_not_shared()?;
        self.wait_for(work)?;
        let Sleeper { cache, pinned, kept, sleep, .. } = &mut *self.0;
        let (tables, stream) = (Tables::of(cache), cache.device().new_stream()?);
        tables.with_copies(&stream, || {
            let saved = Saved::new(backup, (&tables, discarded), (pinned, kept))?;
            let sleep = sleep.insert(Sleep { saved, keeps_backup: *backup == Backup::KeptPinned });
            // SAFETY: the tables keep the pages, and the rest is the caller's.
            unsafe { sleep.saved.save(pinned, &stream) }
        })??;
        Ok(BackedUp(self))
    }

    fn wait_for(&self, work: Vec<SyncPoint>) -> Result<()> {
        let (pool, device) = (self.0.pool(), self.0.cache.device());
        device.synchronize()?;
        for point in
            work.iter().chain(&pool.freed_work()).filter(|it| it.timeline.device() != device)
        {
            if !point.timeline.wait(point.stamp, Duration::MAX)? {
                return Err(Error::Capturing);
            }
        }
        Ok(pool.group.deferred_frees.wait_for(|_| true, pool.deadline())?)
    }

    fn check_not_shared(&self) -> Result<()> {
        let is_shared = self.0.cache.device().is_open_elsewhere(&Tables::of(&self.0.cache).pages());
        if is_shared { Err(Error::Shared) } else { Ok(()) }
    }
}

impl BackedUp<'_> {
    /// Fails if another process has opened some of the pool while it was being backed up.
    pub fn check_not_shared(&self) -> Result<()> {
        self.0.check_not_shared()
    }

    /// Returns every page. The pool sleeps from now on, also if the driver refuses some.
    pub fn fall_asleep(self) -> Result<()> {
        let sleeper = &mut *std::mem::ManuallyDrop::new(self.0).0;
        sleeper.pool().trace_sleep(true);
        let returned = Tables::of(&sleeper.cache).return_pages();
        if let Some(Sleep { saved, keeps_backup: false }) = &mut sleeper.sleep {
            warn_if_failed(saved.host.unpin());
        }
        returned
    }
}

impl Drop for Drowsy<'_> {
    fn drop(&mut self) {
        if let Some(mut sleep) = self.0.sleep.take() {
            warn_if_failed(sleep.saved.host.release());
        }
        self.0.serve_again();
    }
}

/// Memory that stays pinned loses nothing, and so is no reason to fail.
fn warn_if_failed(unpinned: Result<()>) {
    if let Err(error) = unpinned {
        tracing::warn!(%error, "a backup was not unpinned");
    }
}

impl std::fmt::Debug for Sleeper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sleeper").field(&self.cache.name()).field(&self.is_asleep()).finish()
    }
}
