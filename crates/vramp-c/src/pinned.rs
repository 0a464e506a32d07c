//! Pinned host memory near one device.

use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::time::Duration;

use gpu_sys::Device;
use numa_host::PinnedCache;
use rustc_hash::FxHashMap;

use crate::memory::Memory;
use crate::pending::PendingFrees;
use crate::status::{Failure, Result};
use crate::streams::Lane;
use crate::users::User;
use crate::{HostStats, Status, lock};

/// Beyond this many pending bytes, the discovery of a destroyed stream makes a wait for them.
const MAX_PENDING: usize = 1 << 30;

pub(crate) struct Pinned {
    cache: PinnedCache,
    device: Device,
    max_wait: Duration,
    /// The blocks with unregistered streams, which the cache could not ask about, by address. They
    /// have none left once they are freed.
    unregistered: Mutex<FxHashMap<usize, Vec<User>>>,
    /// The addresses and lengths of those that are freed.
    pending: PendingFrees<(usize, usize)>,
}

/// Over all devices, since any of them can use any block.
static STATS: Mutex<Option<HostStats>> = Mutex::new(None);

pub(crate) fn with_stats<T>(body: impl FnOnce(&mut HostStats) -> T) -> T {
    body(lock(&STATS).get_or_insert_default())
}

pub(crate) fn all() -> impl Iterator<Item = &'static Pinned> {
    crate::process::opened().filter_map(|memory| memory.pinned.get())
}

/// The cache that `ptr` points into a block of, with that block.
pub(crate) fn find(ptr: *const u8) -> Result<(&'static Pinned, *mut [u8])> {
    let mut outcome = Err(crate::abi::unknown(ptr as _));
    for pinned in all() {
        outcome = pinned.cache.raw_block(ptr).map(|block| (pinned, block)).map_err(Into::into);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

impl Memory {
    pub fn pinned(&self) -> Result<&Pinned> {
        if let Some(pinned) = self.pinned.get() {
            return Ok(pinned);
        }
        // SAFETY: callers get bare pointers. A data loader's forked workers read pinned tensors.
        let config = unsafe { numa_host::Config::new().share_with_forks() };
        let cache = PinnedCache::with_config(self.device(), config)?;
        let (device, max_wait) = (self.device().clone(), self.cache.max_wait());
        let (unregistered, pending) = Default::default();
        Ok(self.pinned.get_or_init(|| Pinned { cache, device, max_wait, unregistered, pending }))
    }
}

impl Pinned {
    pub fn alloc(&self, len: usize) -> Result<*mut u8> {
        self.recycle_finished();
        let alloc = || self.cache.raw_alloc(len).map_err(Failure::from);
        let outcome = alloc().or_else(|failure| match failure.status() {
            Status::OutOfMemory => self.outlast_pending().and_then(|()| alloc()),
            _ => Err(failure),
        });
        with_stats(|stats| {
            if outcome.is_ok() {
                stats.blocks.add(1);
                stats.requested_bytes.add(len as u64);
            }
            count_pinned(stats);
        });
        outcome
    }

    /// Frees the block of `len` bytes that starts at `ptr`.
    pub fn free(&self, ptr: *const u8, len: usize) -> Result<()> {
        let users = lock(&self.unregistered).get_mut(&ptr.addr()).map(std::mem::take);
        match users {
            None => self.cache.raw_delete(ptr)?,
            Some(users) if users.is_empty() => return Err(crate::abi::unknown(ptr.cast())),
            Some(users) => {
                self.pending.push((ptr.addr(), len), &users);
                self.recycle_finished();
            }
        }
        with_stats(|stats| {
            stats.blocks.remove(1);
            stats.requested_bytes.remove(len as u64);
        });
        Ok(())
    }

    /// Records a stream for the block that starts at `ptr`.
    pub fn record_use(&self, ptr: *const u8, lane: &Lane) -> Result<()> {
        if !matches!(lane, Lane::Unregistered(..)) {
            // The block keeps the stream, unless that is being captured.
            return Ok(self.cache.raw_record_use(ptr, lane.stream())?);
        }
        let user = lane.as_user()?;
        match lock(&self.unregistered).entry(ptr.addr()) {
            Entry::Occupied(freed) if freed.get().is_empty() => {
                return Err(crate::abi::unknown(ptr.cast()));
            }
            Entry::Occupied(users) if users.get().contains(&user) => {}
            users => users.or_default().push(user),
        }
        Ok(())
    }

    /// As [`Memory::collect_if_crowded`]. The host has no shortage that would end the pile-up.
    pub fn collect_if_crowded(&self) -> Result<()> {
        let bytes: usize = self.pending.map(|&(_, len)| len).into_iter().sum();
        if bytes > MAX_PENDING { self.outlast_pending() } else { Ok(()) }
    }

    pub fn trim(&self) -> Result<()> {
        self.outlast_pending()?;
        let outcome = self.cache.trim();
        with_stats(count_pinned);
        Ok(outcome.map(drop)?)
    }

    /// After a failure the blocks stay pending.
    fn recycle_finished(&self) {
        let _ = self.pending.poll(|block| self.recycle(block));
    }

    fn outlast_pending(&self) -> Result<()> {
        Ok(self.pending.outlast((&self.device, self.max_wait), |_| true, |it| self.recycle(it))?)
    }

    fn recycle(&self, (address, _): (usize, usize)) {
        lock(&self.unregistered).remove(&address);
        // It cannot fail, since the cache has held the block all along.
        let _ = self.cache.raw_delete(std::ptr::without_provenance(address));
    }
}

fn count_pinned(stats: &mut HostStats) {
    let (ranges, bytes) = all().map(|it| it.cache.stats()).fold((0, 0), |sums, it| {
        (sums.0 + it.registrations as u64, sums.1 + it.pinned_bytes as u64)
    });
    stats.registrations.set(ranges);
    stats.pinned_bytes.set(bytes);
}
