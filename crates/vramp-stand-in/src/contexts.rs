//! Following the program's contexts and captures, and finding the device that serves a call.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::RwLockWriteGuard;
use std::sync::atomic::Ordering::Relaxed;

use numa_host::PinnedCache;

use crate::blocks::{BLOCKS, Memory};
use crate::device::DeviceState;
use crate::driver::{self, Handle, OUT_OF_MEMORY, SUCCESS, Status, fetch, real};
use crate::pools::{Pool, RELEASE_THRESHOLD};
use crate::process::{self, Process};
use crate::{janitor, late_frees, notices};

/// Runs `body` for the current context, if that is a primary one. Its caches are made at the first call.
pub fn with_current<T>(body: impl FnOnce(&Process, &DeviceState) -> Option<T>) -> Option<T> {
    let context = driver::current_context()?;
    let mut process = process::read()?;
    if process.device_of(context).is_none() && !process.unserved_contexts.contains(&context) {
        drop(process);
        open(&mut *process::write()?, context);
        process = process::read()?;
    }
    late_frees::collect(&process);
    body(&process, process.device_of(context)?)
}

/// Makes the caches for `context`, unless it has them or cannot be served.
pub fn open(process: &mut Process, context: Handle) {
    let is_known =
        process.device_of(context).is_some() || process.unserved_contexts.contains(&context);
    if is_known || process.has_captures() {
        return;
    }
    let opened = primary_ordinal(context).map(|ordinal| {
        without_signals(|| DeviceState::open(ordinal, context).inspect(|_| janitor::start()))
    });
    match opened {
        Some(Ok(mut device)) => {
            // SAFETY: it writes a pool's handle.
            let default =
                fetch(|out| unsafe { real!(cuDeviceGetDefaultMemPool(out, device.ordinal)) });
            default.into_iter().for_each(|handle| add_pool(process, handle, device.ordinal));
            device.find_current_pool(&process.pools);
            process.shares_pinned_memory |= !process.devices.is_empty();
            process.devices.push(device);
            return;
        }
        Some(Err(error)) => {
            notices::say(format_args!("{error}, so the driver serves this program"))
        }
        None => {}
    }
    process.unserved_contexts.insert(context);
}

/// Begins to keep the figures of a pool, unless that has begun.
pub fn add_pool(process: &mut Process, handle: Handle, ordinal: c_int) {
    if !process.pools.contains_key(&handle) {
        // SAFETY: that attribute is a 64-bit number.
        let keeps =
            fetch(|out| unsafe { real!(cuMemPoolGetAttribute(handle, RELEASE_THRESHOLD, out)) });
        let pool = Pool::new(handle, ordinal, &mut process.ended_pools);
        pool.keeps.store(keeps.unwrap_or(0), Relaxed);
        process.pools.insert(handle, pool);
    }
}

/// `cuDevicePrimaryCtxRetain`.
pub fn retain(ordinal: c_int, real: impl FnOnce() -> Status) -> Status {
    let Some(was_active) = is_active(ordinal) else { return real() };
    let Some(mut process) = process::write() else { return real() };
    let status = real();
    if status == SUCCESS {
        if !was_active {
            process.retains.entry(ordinal).or_insert(0);
            // The new context may have the handle of one that has been destroyed.
            process.unserved_contexts.clear();
        }
        process.retains.entry(ordinal).and_modify(|count| *count += 1);
        process.shares_pinned_memory |= process.retains.len() > 1;
    }
    status
}

/// `cuDevicePrimaryCtxRelease`. Our own reference must not keep the context from ending.
pub fn release(ordinal: c_int, real: impl FnOnce() -> Status) -> Status {
    let Some(mut process) = write_if_started(ordinal) else {
        return real();
    };
    if let Some(count) = process.retains.get_mut(&ordinal).filter(|count| **count > 0) {
        *count -= 1;
        if *count == 0 {
            close(&mut process, ordinal);
        }
    }
    real()
}

/// `cuDevicePrimaryCtxReset`.
pub fn reset(ordinal: c_int, real: impl FnOnce() -> Status) -> Status {
    let Some(mut process) = write_if_started(ordinal) else {
        return real();
    };
    close(&mut process, ordinal);
    real()
}

/// Follows a call that has made a context, or has let one use another's device memory.
pub fn note_sharing(status: Status, of_device_memory: bool) -> Status {
    if let Some(mut process) = (status == SUCCESS).then(process::write).flatten() {
        process.shares_pinned_memory = true;
        process.shares_device_memory |= of_device_memory;
    }
    status
}

/// Makes a call that vramp does not serve, and again without the idle cache if it has run out of memory.
#[inline(always)]
pub fn with_room(real: impl Fn() -> Status) -> Status {
    match real() {
        OUT_OF_MEMORY if give_up_cache() => real(),
        status => status,
    }
}

#[cold]
fn give_up_cache() -> bool {
    let Some(process) = process::read_if_used() else { return false };
    late_frees::collect(&process);
    let trim_pinned = |it: &PinnedCache| it.trim().is_ok_and(|bytes| bytes > 0);
    let trim = |it: &DeviceState| it.trim() | it.pinned.each_ref().map(trim_pinned).contains(&true);
    process.devices.iter().filter(|device| trim(device)).count() > 0
}

/// Frees all that a context's end would, while the context is still there.
fn close(process: &mut Process, ordinal: c_int) {
    let Some(index) = process.devices.iter().position(|it| it.ordinal == ordinal) else { return };
    let mut state = process.devices.swap_remove(index);
    let device = state.device().clone();
    process.captures.retain(|_, capture| capture.context != state.context);
    state.capture_guard = None;
    process.end_captures(|_| false);
    // After a failure the context is lost, and its work with it.
    let _ = device.synchronize();
    late_frees::drop_all_of(ordinal);
    let (mut pointers, mut survivors) = (Vec::new(), Vec::new());
    BLOCKS.for_each(|block| pointers.extend((block.ordinal == ordinal).then_some(block.ptr)));
    for mut block in pointers.into_iter().filter_map(|ptr| BLOCKS.remove(ptr)) {
        if let Memory::Ordered { buffer, .. } = &mut block.memory {
            survivors.extend(buffer.take());
            block.put_back();
        }
    }
    process.streams.retain(|_, stream| stream.as_ref().is_some_and(|it| it.ordinal != ordinal));
    state.trim();
    drop(state);
    let _ = device.synchronize();
    // Their pages must stay mapped. Their cache can never be used again, since its events end here.
    std::mem::forget(survivors);
    drop(device);
    // SAFETY: opening the device has retained it.
    unsafe { real!(cuDevicePrimaryCtxRelease_v2(ordinal)) };
}

/// Locks the process for writing, unless the driver has not started or lacks that device. A child that is
/// forked before the start must still find the lock unused.
pub fn write_if_started(ordinal: c_int) -> Option<RwLockWriteGuard<'static, Process>> {
    is_active(ordinal).and_then(|_| process::write())
}

/// Whether a device's primary context exists. It is `None` before the driver has started.
fn is_active(ordinal: c_int) -> Option<bool> {
    let mut flags: c_uint = 0;
    // SAFETY: it writes two integers.
    let ask = |out| unsafe { real!(cuDevicePrimaryCtxGetState(ordinal, &raw mut flags, out)) };
    fetch::<c_int>(ask).map(|active| active != 0)
}

/// The device whose primary context this is.
fn primary_ordinal(context: Handle) -> Option<c_int> {
    let mut ordinal: c_int = 0;
    // SAFETY: each writes one value, and the release undoes the retain.
    unsafe {
        let status = driver::in_context(context, || real!(cuCtxGetDevice(&raw mut ordinal)));
        // Retaining a context that does not exist would make it.
        if status != SUCCESS || !is_active(ordinal)? {
            return None;
        }
        let primary: Handle = fetch(|out| real!(cuDevicePrimaryCtxRetain(out, ordinal)))?;
        real!(cuDevicePrimaryCtxRelease_v2(ordinal));
        (primary == context).then_some(ordinal)
    }
}

/// The threads that `body` starts get none of the program's signals.
fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = body();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        result
    }
}
