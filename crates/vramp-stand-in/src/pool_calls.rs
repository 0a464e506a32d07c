//! Following the calls that make, choose, share and trim the driver's pools.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use crate::device::DeviceState;
use crate::driver::{Handle, SUCCESS, Status, fetch, real};
use crate::pools::Pool;
use crate::process::{self, Process};
use crate::{contexts, notices};

/// `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location: Location,
    /// The security attributes, the largest size and the usage, and room for later fields.
    rest: [u64; 9],
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Location {
    kind: c_int,
    id: c_int,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: c_int,
}

const ON_DEVICE: c_int = 1;

/// Follows `cuMemPoolCreate`. A pool with any special property stays the driver's.
pub fn add_pool(handle: Handle, properties: PoolProperties) {
    const PINNED: c_int = 1;
    let PoolProperties { allocation_type, handle_types, location, rest } = properties;
    if (allocation_type, handle_types, location.kind, rest) == (PINNED, 0, ON_DEVICE, [0; 9])
        && let Some(mut process) = process::write()
    {
        contexts::add_pool(&mut process, handle, location.id);
    }
}

/// `cuMemPoolDestroy`. Its live blocks stay valid, and its device goes back to the default pool.
pub fn destroy_pool(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    change_pools(real, |process| process.ended_pools.extend(process.pools.remove(&handle)))
}

/// Makes a call that may give a device another current pool.
pub fn change_pools(real: impl FnOnce() -> Status, change: impl FnOnce(&mut Process)) -> Status {
    let Some(mut guard) = contexts::write_if_started(0) else {
        return real();
    };
    let (status, process) = (real(), &mut *guard);
    if status == SUCCESS {
        change(process);
        for device in &mut process.devices {
            device.find_current_pool(&process.pools);
        }
    }
    status
}

/// Follows `cuMemPoolSetAccess`. The pool's later blocks are the driver's, and its present ones are opened too.
pub fn share_pool(handle: Handle, accesses: &[Access]) -> Option<()> {
    let mut process = process::write()?;
    // SAFETY: both write one value.
    let (count, default_of) = unsafe {
        let default_of =
            |it: c_int| fetch::<Handle>(|out| real!(cuDeviceGetDefaultMemPool(out, it)));
        (fetch::<c_int>(|out| real!(cuDeviceGetCount(out)))?, default_of)
    };
    // A default pool is otherwise first seen when its device is opened.
    if let Some(ordinal) = (0..count).find(|&ordinal| default_of(ordinal) == Some(handle)) {
        contexts::add_pool(&mut process, handle, ordinal);
    }
    let pool = process.pools.get(&handle)?;
    let is_peer = |it: &&Access| {
        it.flags != 0 && it.location != Location { kind: ON_DEVICE, id: pool.ordinal }
    };
    for Access { location, .. } in accesses.iter().filter(is_peer) {
        pool.is_served.store(false, Relaxed);
        if let Some(owner) = process.device(pool.ordinal).filter(|_| pool.used.now() > 0) {
            allow_peer(owner, location.id);
        }
    }
    Some(())
}

fn allow_peer(owner: &DeviceState, ordinal: c_int) {
    let Ok(peer) = owner.driver.device(ordinal as usize) else { return };
    if let Err(error) = owner.device().allow_peer(&peer) {
        notices::say(format_args!("device {ordinal} cannot use a pool's present blocks: {error}"));
    }
}

/// Runs `body` after a call on a pool that has succeeded, if vramp keeps the figures of that pool.
pub fn after(status: Status, handle: Handle, body: impl FnOnce(&Process, &Pool)) -> Status {
    if let Some(process) = process::read_if_used().filter(|_| status == SUCCESS)
        && let Some(pool) = process.pools.get(&handle)
    {
        body(&process, pool);
    }
    status
}

/// Follows `cuMemPoolTrimTo`, which never waits. What is busy now is left to the janitor.
pub fn trim_pool(process: &Process, pool: &Pool, bytes: usize) {
    pool.keeps.fetch_min(bytes as u64, Relaxed);
    let device = process.device(pool.ordinal).filter(|_| !process.has_captures());
    if let Some(device) =
        device.filter(|it| it.ordered.stats().reserved_bytes > bytes && it.is_idle())
    {
        let _ = device.ordered.trim();
    }
}
