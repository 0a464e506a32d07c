//! Pinned host memory. Each device has a cache near it, and any device can use any block.

use std::cmp::Ordering;
use std::sync::OnceLock;
use std::time::Instant;

use device_cache::DeviceCache;
use gpu_sys::ProcessMutex;
use gpu_sys::lock::rank;
use numa_host::PinnedCache;

use crate::counters::HostStats;
use crate::handles::MAX_DEVICES;
use crate::status::{Result, unknown};
use crate::streams::NamedStream;

static CACHES: [OnceLock<PinnedCache>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
static STATS: ProcessMutex<rank::HostStats, HostStats> = ProcessMutex::new();

pub(crate) fn with_stats<T>(body: impl FnOnce(&mut HostStats) -> T) -> T {
    body(&mut STATS.lock())
}

/// Allocates near the device of `device_cache`, and in a shortage waits as long as that would.
pub(crate) fn alloc(device_cache: &DeviceCache, len: usize) -> Result<*mut u8> {
    let device = device_cache.device();
    let slot = &CACHES[device.ordinal()];
    let cache = match slot.get() {
        Some(cache) => cache,
        None => {
            // SAFETY: callers get bare pointers. A data loader's forked workers read pinned tensors.
            let config = unsafe { numa_host::Config::new().share_with_forks() };
            let cache = PinnedCache::with_config(device, config.max_wait(device_cache.max_wait()))?;
            slot.get_or_init(|| cache)
        }
    };
    let (start, outcome) = (Instant::now(), cache.raw_alloc(len));
    with_stats(|stats| {
        if outcome.is_ok() {
            stats.blocks.add(1);
            stats.requested_bytes.add(len as u64);
        }
        count_pinned(stats, start);
    });
    Ok(outcome?)
}

pub(crate) fn free(ptr: *const u8) -> Result<()> {
    let (cache, block) = find(ptr)?;
    cache.raw_delete(ptr)?;
    with_stats(|stats| {
        stats.blocks.remove(1);
        stats.requested_bytes.remove(block.len() as u64);
    });
    Ok(())
}

/// The cache that `ptr` points into a block of, with that block.
pub(crate) fn find(ptr: *const u8) -> Result<(&'static PinnedCache, *mut [u8])> {
    let mut outcome = Err(unknown(ptr.cast()));
    for cache in caches() {
        outcome = cache.raw_block(ptr).map(|block| (cache, block)).map_err(Into::into);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

pub(crate) fn record_use(cache: &PinnedCache, ptr: *const u8, stream: &NamedStream) -> Result<()> {
    Ok(match stream {
        NamedStream::Unregistered { is_captured: false, known: Some(known), .. } => {
            cache.raw_record_timeline(ptr, &known.timeline)
        }
        // The block keeps the stream, unless that is being captured.
        _ => cache.raw_record_use(ptr, stream.caller().stream()),
    }?)
}

/// Follows the discovery that a stream has been destroyed.
pub(crate) fn wait_if_crowded() -> Result<()> {
    Ok(caches().try_for_each(PinnedCache::wait_if_crowded)?)
}

pub(crate) fn trim() -> Result<()> {
    let start = Instant::now();
    let outcome = caches().try_for_each(|cache| cache.trim().map(drop));
    with_stats(|stats| count_pinned(stats, start));
    Ok(outcome?)
}

fn caches() -> impl Iterator<Item = &'static PinnedCache> {
    CACHES.iter().filter_map(OnceLock::get)
}

/// Follows a call that began at `start`, and may have pinned or unpinned memory.
fn count_pinned(stats: &mut HostStats, start: Instant) {
    let (ranges, bytes) = caches().map(PinnedCache::stats).fold((0, 0), |sums, it| {
        (sums.0 + it.registrations as u64, sums.1 + it.pinned_bytes as u64)
    });
    match bytes.cmp(&stats.pinned_bytes.current) {
        Ordering::Greater => stats.pinning.add(start.elapsed()),
        Ordering::Less => stats.unpinning.add(start.elapsed()),
        Ordering::Equal => {}
    }
    stats.registrations.set(ranges);
    stats.pinned_bytes.set(bytes);
}
