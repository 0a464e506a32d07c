//! Putting one pool and its graph pools to sleep, and waking them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use device_cache::DeviceCache;
use device_cache::graphs::internal::{Pool, TableRef};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{Device, DevicePtr, Stream};
use numa_host::PinnedCache;

use crate::backup::{Backup, Saved};
use crate::error::{Error, Result};
use crate::host::HostBackup;
use crate::internals::INTERNALS;

/// Waking maps this much at a time, and copies into one such run while it maps the next.
const RUN: u64 = 128 << 20;

/// Whether a pool sleeps, and its backup. If this is dropped while it does, it sleeps for good.
pub struct Sleeper {
    cache: DeviceCache,
    pinned: PinnedCache,
    /// Set while it sleeps.
    sleep: Option<Sleep>,
    /// The pinned memory of an earlier sleep.
    kept: HostBackup,
}

struct Sleep {
    saved: Saved,
    keeps_backup: bool,
    /// Each address at which an alias shows a page, with that page's primary addresses, in order.
    aliases: Vec<(DevicePtr, Range<DevicePtr>)>,
}

/// A pool that refuses requests, and still has its pages. Dropping this makes it serve again.
#[derive(Debug)]
pub struct Drowsy<'a> {
    sleeper: &'a mut Sleeper,
    is_backed_up: bool,
}

/// The pinned memory that the sleepers of one device can share.
pub fn pinned_cache_for(device: &Device) -> Result<PinnedCache> {
    let threads = std::env::var("TUNE_THREADS").map_or(8, |it| it.parse().unwrap());
    Ok(PinnedCache::with_config(device, numa_host::Config::new().staging_threads(threads))?)
}

/// Makes sure that these sleepers of one cache can all wake, by a trim if need be.
pub fn make_room(sleepers: &[&Sleeper]) -> Result<()> {
    let Some(pool) = sleepers.first().map(|it| it.pool()) else { return Ok(()) };
    if shortage_of(sleepers)?.is_some() {
        pool.trim_group(pool.deadline())?;
    }
    shortage_of(sleepers)?.map_or(Ok(()), Err)
}

fn shortage_of(sleepers: &[&Sleeper]) -> Result<Option<Error>> {
    let tables = Vec::from_iter(sleepers.iter().flat_map(|it| it.pool().tables()));
    let Some(first) = tables.first() else { return Ok(None) };
    let needed: u64 = tables.iter().map(|it| it.with(|table| table.sleeping_bytes())).sum();
    let missing = needed.saturating_sub(first.with(|table| table.room_to_wake())?);
    let device = sleepers[0].cache.device().ordinal();
    Ok((missing > 0).then_some(Error::OutOfMemory { device, needed, missing }))
}

impl Sleeper {
    /// For the pool of `cache`, which is awake.
    pub fn new(cache: DeviceCache, pinned: PinnedCache) -> Self {
        Self { cache, pinned, sleep: None, kept: HostBackup::default() }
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

    /// Makes the pool refuse requests, and waits for the device. It is `None` if the pool sleeps already,
    /// and then only tries again the pages that the driver had refused to take.
    pub fn begin_sleep(&mut self) -> Result<Option<Drowsy<'_>>> {
        self.cache.check_not_forked()?;
        if self.is_asleep() {
            return self.return_leftovers().map(|()| None);
        }
        // This fails during a capture. It also ends dropped graphs, and what they kept.
        self.cache.device().synchronize()?;
        self.pool().refuse_requests()?;
        Ok(Some(Drowsy { sleeper: self, is_backed_up: false }))
    }

    /// Gets pages at the old addresses, and fills them. After a failure it is still asleep.
    pub fn wake(&mut self) -> Result<()> {
        self.cache.check_not_forked()?;
        let Some(sleep) = &self.sleep else { return Ok(()) };
        // The queue may hold a half-made mapping that is in the way.
        self.cache.device().poll_deferred();
        make_room(&[self])?;
        let (tables, stream) = (self.pool().tables(), self.cache.device().new_stream()?);
        set_being_copied(&tables, true);
        let restored = self.restore(&tables, &sleep.saved, &stream);
        let finished = stream.finish_unordered();
        if !matches!((&restored, &finished), (Ok(true), Ok(()))) {
            // Pages that cannot be returned now are tried again by the next sleep, and used by the next wake.
            let returned = finished.map_err(Error::from).and_then(|()| self.return_pages());
            restored.and(returned)?;
            return Err(shortage_of(&[self])?.unwrap_or_else(|| self.shortage_of_one_page()));
        }
        set_being_copied(&tables, false);
        self.pool().trace_sleep(false);
        self.pool().serve_requests();
        match self.sleep.take() {
            Some(Sleep { saved, keeps_backup: true, .. }) => self.kept = saved.host,
            Some(Sleep { mut saved, .. }) if saved.host.is_pinned() => {
                warn_if_failed(saved.host.release())
            }
            Some(Sleep { saved, .. }) if saved.host.bytes() > 0 => saved.host.release_soon(),
            _ => {}
        }
        Ok(())
    }

    /// Gives the host back the memory that was kept pinned. If the pool sleeps in it, waking will.
    pub fn release_backup(&mut self) -> Result<()> {
        self.cache.check_not_forked()?;
        let Some(sleep) = &mut self.sleep else { return self.kept.release() };
        sleep.keeps_backup = false;
        sleep.saved.host.unpin().and(self.kept.release())
    }

    /// Fills `dst` with the saved bytes from `ptr` on. Says whether it sleeps, and has all of them.
    pub fn read_backup(&self, mut ptr: DevicePtr, mut dst: &mut [u8]) -> Result<bool> {
        let Some(Sleep { saved, aliases, .. }) = &self.sleep else { return Ok(false) };
        for (at, page) in
            &aliases[aliases.partition_point(|(at, _)| *at <= ptr).saturating_sub(1)..]
        {
            let Some(primary) =
                ptr.checked_sub(*at).map(|it| page.start + it).filter(|it| page.contains(it))
            else {
                break;
            };
            let part = dst.split_off_mut(..dst.len().min((page.end - primary) as usize));
            let part = part.expect("it is no longer than the rest");
            ptr += part.len() as u64;
            if !saved.read(primary, part)? {
                return Ok(false);
            }
        }
        saved.read(ptr, dst)
    }

    fn pool(&self) -> &Arc<Pool> {
        INTERNALS.pool(&self.cache)
    }

    /// Says whether the device had room.
    fn restore(&self, tables: &[TableRef], saved: &Saved, stream: &Stream) -> Result<bool> {
        let (sender, receiver) = channel();
        let receiver = std::sync::Mutex::new(receiver);
        let copy = || {
            let mapped = receiver.lock().expect("only one thread copies");
            mapped.iter().try_for_each(|first| {
                let runs = Vec::from_iter([first].into_iter().chain(mapped.try_iter()));
                // SAFETY: the pool serves nobody, and releases nothing until the stream has finished.
                unsafe { saved.restore(&self.pinned, stream, &runs) }
            })
        };
        thread::scope(|scope| {
            let builder =
                (saved.bytes() > RUN).then(|| thread::Builder::new().name("vramp-wake".into()));
            let copier = builder.and_then(|it| it.spawn_scoped(scope, copy).ok());
            let has_room = map_pages(tables, sender);
            // With little to copy, or no thread to be had, this one does it.
            let copied = copier.map_or_else(copy, |it| it.join().expect("copying does not panic"));
            copied.and(has_room)
        })
    }

    /// Returns every page. No work may use any.
    fn return_pages(&self) -> Result<()> {
        let tables = self.pool().tables();
        let outcome =
            tables.iter().map(|it| it.with(|table| table.sleep())).fold(Ok(()), Result::and);
        set_being_copied(&tables, false);
        Ok(outcome?)
    }

    fn return_leftovers(&self) -> Result<()> {
        if self.pool().tables().iter().all(|it| it.with(|table| table.held_bytes() == 0)) {
            return Ok(());
        }
        // A wake that failed may have left copies running.
        self.cache.device().synchronize()?;
        self.return_pages()
    }

    /// For a driver that refuses though its count of free memory would do. It needs some for its tables.
    fn shortage_of_one_page(&self) -> Error {
        let (device, tables) = (self.cache.device(), self.pool().tables());
        let needed = tables.iter().map(|it| it.with(|table| table.sleeping_bytes())).sum();
        let missing = device.page_granularity().unwrap_or(0) as u64;
        Error::OutOfMemory { device: device.ordinal(), needed, missing }
    }
}

impl Drowsy<'_> {
    /// The pool.
    pub fn cache(&self) -> &DeviceCache {
        &self.sleeper.cache
    }

    /// The primary addresses of all its pages.
    pub fn pages(&self) -> Vec<Range<DevicePtr>> {
        self.sleeper
            .pool()
            .tables()
            .iter()
            .flat_map(|it| it.with(|table| table.runs(u64::MAX)))
            .collect()
    }

    /// Waits for the device and for `work`, and copies each live block that is not `discarded`.
    ///
    /// # Safety
    /// From now until the pool is awake again, nothing may be queued on its memory.
    pub unsafe fn back_up(
        &mut self,
        backup: &Backup,
        work: Vec<SyncPoint>,
        discarded: impl Fn(DevicePtr) -> bool,
    ) -> Result<()> {
        let Sleeper { cache, pinned, kept, sleep } = &mut *self.sleeper;
        let (pool, device) = (INTERNALS.pool(cache), cache.device());
        device.synchronize()?;
        for point in
            work.iter().chain(&pool.freed_work()).filter(|it| it.timeline.device() != device)
        {
            if !point.timeline.wait(point.stamp, Duration::MAX)? {
                return Err(Error::Capturing);
            }
        }
        pool.group.poll_deferred_frees();
        let (tables, stream) = (pool.tables(), device.new_stream()?);
        set_being_copied(&tables, true);
        let blocks = tables.iter().filter_map(TableRef::snapshot).flat_map(|it| it.blocks);
        let ranges = blocks.filter(|it| !discarded(it.ptr)).flat_map(|it| it.pieces).collect();
        let mut aliases =
            Vec::from_iter(tables.iter().flat_map(|it| it.with(|it| it.aliased_pages())));
        aliases.sort_unstable_by_key(|&(at, _)| at);
        let (saved, keeps_backup) =
            (Saved::new(backup, ranges, kept)?, *backup == Backup::KeptPinned);
        let Sleep { saved, .. } = sleep.insert(Sleep { saved, keeps_backup, aliases });
        // SAFETY: the tables release nothing until the stream has finished, and the rest is the caller's.
        let queued = unsafe { saved.save(pinned, &stream) };
        let finished = stream.finish_unordered();
        queued.and(Ok(finished?)).map(|()| self.is_backed_up = true)
    }

    /// Returns every page, after a backup that has succeeded. The pool sleeps from now on, also if the
    /// driver refuses some.
    pub fn fall_asleep(self) -> Result<()> {
        assert!(self.is_backed_up, "a pool is backed up before it sleeps");
        let sleeper = &mut *std::mem::ManuallyDrop::new(self).sleeper;
        sleeper.pool().trace_sleep(true);
        let returned = sleeper.return_pages();
        if let Some(Sleep { saved, keeps_backup: false, .. }) = &mut sleeper.sleep {
            warn_if_failed(saved.host.unpin());
        }
        returned
    }
}

impl Drop for Drowsy<'_> {
    fn drop(&mut self) {
        if let Some(mut sleep) = self.sleeper.sleep.take() {
            warn_if_failed(sleep.saved.host.release());
        }
        set_being_copied(&self.sleeper.pool().tables(), false);
        self.sleeper.pool().serve_requests();
    }
}

/// Sends each run once it has memory, and says whether the device had room for all.
fn map_pages(tables: &[TableRef], mapped: Sender<Range<DevicePtr>>) -> Result<bool> {
    for table in tables {
        for run in table.with(|it| it.runs(RUN)) {
            if table.with(|it| it.wake_run(run.clone()))?.is_none() {
                return Ok(false);
            }
            mapped.send(run).expect("the receiver outlives this call");
        }
        if table.with(|it| it.wake_aliases())?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn set_being_copied(tables: &[TableRef], is_being_copied: bool) {
    tables.iter().for_each(|it| it.with(|table| table.is_being_copied = is_being_copied));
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
