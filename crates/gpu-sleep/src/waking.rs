//! Finding the room for sleeping pools, and filling their pages while later ones are still being mapped.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use device_cache::DeviceCache;
use gpu_sys::{DevicePtr, Stream};
use numa_host::PinnedCache;

use crate::backup::Saved;
use crate::error::{Error, Result};
use crate::internals::INTERNALS;
use crate::tables::Tables;

/// How much is mapped at a time.
const RUN: u64 = 128 << 20;

/// Makes sure that these pools of one cache can all wake, by trimming every pool if need be.
pub fn make_room(pools: &[&DeviceCache]) -> Result<()> {
    if missing_bytes(pools)? > 0 {
        INTERNALS.pool(pools[0]).make_room_to_wake()?;
    }
    match missing_bytes(pools)? {
        0 => Ok(()),
        missing => Err(out_of_memory(pools, missing)),
    }
}

/// The error for a wake that the driver has refused. Its count of free memory may say that there was room,
/// since it needs some for its own tables.
pub(crate) fn refusal(pool: &DeviceCache) -> Error {
    let least = pool.device().page_granularity().unwrap_or(0) as u64;
    missing_bytes(&[pool]).map_or_else(|error| error, |it| out_of_memory(&[pool], it.max(least)))
}

fn needed_bytes(pools: &[&DeviceCache]) -> u64 {
    pools.iter().map(|pool| Tables::of(pool).sleeping_bytes()).sum()
}

fn missing_bytes(pools: &[&DeviceCache]) -> Result<u64> {
    let Some(table) = pools.first().and_then(|pool| Tables::of(pool).0.pop()) else { return Ok(0) };
    Ok(needed_bytes(pools).saturating_sub(table.with(|table| table.room_to_wake())?))
}

fn out_of_memory(pools: &[&DeviceCache], missing: u64) -> Error {
    Error::OutOfMemory { device: pools[0].device().ordinal(), needed: needed_bytes(pools), missing }
}

/// Maps all pages and aliases, and queues filling them. Says whether the device had room.
///
/// # Safety
/// The pages must stay mapped, and be left alone, until the stream has finished.
pub(crate) unsafe fn restore(
    tables: &Tables,
    saved: &Saved,
    pinned: &PinnedCache,
    stream: &Stream,
) -> Result<bool> {
    let (sender, receiver) = channel();
    let receiver = Mutex::new(receiver);
    let copy = || {
        let mapped = receiver.lock().expect("only one thread copies");
        mapped.iter().try_for_each(|first| {
            let runs = Vec::from_iter([first].into_iter().chain(mapped.try_iter()));
            // SAFETY: passed on to the caller.
            unsafe { saved.restore(pinned, stream, &runs) }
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

/// Sends each run once it has memory, and says whether the device had room for all.
fn map_pages(tables: &Tables, mapped: Sender<Range<DevicePtr>>) -> Result<bool> {
    for table in &tables.0 {
        for run in table.with(|it| it.runs(RUN)) {
            if table.with(|it| it.wake_run(run.clone()))?.is_none() {
                return Ok(false);
            }
            mapped.send(run).expect("the receiver outlives this call");
        }
        if table.with(|it| it.map_missing())?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}
