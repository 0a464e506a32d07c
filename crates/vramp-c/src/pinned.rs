//! Pinned host memory near one device.

use std::sync::Mutex;

use numa_host::PinnedCache;

use crate::memory::Memory;
use crate::status::Result;
use crate::streams::Lane;
use crate::{HostStats, lock};

pub(crate) struct Pinned {
    cache: PinnedCache,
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
        Ok(self.pinned.get_or_init(|| Pinned { cache }))
    }
}

impl Pinned {
    pub fn alloc(&self, len: usize) -> Result<*mut u8> {
        let outcome = self.cache.raw_alloc(len);
        with_stats(|stats| {
            if outcome.is_ok() {
                stats.blocks.add(1);
                stats.requested_bytes.add(len as u64);
            }
            count_pinned(stats);
        });
        Ok(outcome?)
    }

    pub fn free(&self, ptr: *const u8, len: usize) -> Result<()> {
        self.cache.raw_delete(ptr)?;
        with_stats(|stats| {
            stats.blocks.remove(1);
            stats.requested_bytes.remove(len as u64);
        });
        Ok(())
    }

    pub fn record_use(&self, ptr: *const u8, lane: &Lane) -> Result<()> {
        // The block keeps the stream, unless that is being captured.
        let stream = match lane {
            Lane::Registered(instance) | Lane::Stranger(instance, _) => instance.stream(),
            Lane::Captured(stream) => stream,
        };
        Ok(self.cache.raw_record_use(ptr, stream)?)
    }

    pub fn trim(&self) -> Result<()> {
        let outcome = self.cache.trim();
        with_stats(count_pinned);
        Ok(outcome.map(drop)?)
    }
}

fn count_pinned(stats: &mut HostStats) {
    let (ranges, bytes) = all().map(|it| it.cache.stats()).fold((0, 0), |sums, it| {
        (sums.0 + it.registrations as u64, sums.1 + it.pinned_bytes as u64)
    });
    stats.registrations.set(ranges);
    stats.pinned_bytes.set(bytes);
}
