//! Following the program's contexts and captures, and finding the device that serves a call.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::blocks::{BLOCKS, Memory};
use crate::device::DeviceState;
use crate::driver::{self, Handle, OUT_OF_MEMORY, SUCCESS, Status, fetch, real};
use crate::pools::Pool;
use crate::process::{self, Process};
use crate::{janitor, notices};

/// Runs `body` for the current context, if that is a primary one. Its caches are made at the first call.
pub fn with_current<T>(body: impl FnOnce(&Process, &DeviceState) -> Option<T>) -> Option<T> {
    let context = driver::current_context()?;
    let mut process = process::read()?;
    if process.device_of(context).is_none() && !process.unserved_contexts.contains(&context) {
        drop(process);
        open(&mut *process::write()?, context);
        process = process::read()?;
    }
    body(&process, process.device_of(context)?)
}

/// Makes the caches for `context`, unless it has them or cannot be served.
pub fn open(process: &mut Process, context: Handle) {
    let is_known =
        process.device_of(context).is_some() || process.unserved_contexts.contains(&context);
    if is_known || process.open_captures > 0 {
        return;
    }
    let opened = primary_ordinal(context).map(|ordinal| {
        without_signals(|| DeviceState::open(ordinal, context).inspect(|_| janitor::start()))
    });
    match opened {
        Some(Ok(mut device)) => {
            // SAFETY: both write a pool's handle.
            let (default, current) = unsafe {
                let default = fetch(|out| real!(cuDeviceGetDefaultMemPool(out, device.ordinal)));
                (default, fetch::<Handle>(|out| real!(cuDeviceGetMemPool(out, device.ordinal))))
            };
            default.into_iter().for_each(|handle| add_pool(process, handle, device.ordinal));
            device.current_pool = current.and_then(|handle| process.pools.get(&handle).cloned());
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
    const RELEASE_THRESHOLD: c_int = 4;
    process.pools.entry(handle).or_insert_with(|| {
        // SAFETY: that attribute is a 64-bit number.
        let keeps =
            fetch(|out| unsafe { real!(cuMemPoolGetAttribute(handle, RELEASE_THRESHOLD, out)) });
        Arc::new(Pool { keeps: keeps.unwrap_or(0_u64).into(), ..Pool::new(handle, ordinal) })
    });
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
    let Some(mut process) = is_active(ordinal).and_then(|_| process::write()) else {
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
    let Some(mut process) = is_active(ordinal).and_then(|_| process::write()) else {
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

/// `cuStreamBeginCapture`. Until the last capture ends, all allocations go to the driver.
pub fn begin_capture(real: impl FnOnce() -> Status) -> Status {
    // The driver could not be given idle memory once it needs that. Too little to matter may stay.
    if let Some(process) = process::read_if_used().filter(|it| it.open_captures == 0) {
        for device in &process.devices {
            let free = device.device().memory_info().map_or(0, |info| info.free);
            if device.reserved_and_idle().1 > free / 16 && device.is_idle() {
                device.trim();
            }
        }
    }
    let Some(mut process) = is_active(0).and_then(|_| process::write()) else { return real() };
    let status = real();
    process.open_captures += usize::from(status == SUCCESS);
    status
}

/// `cuStreamBeginCaptureToGraph`.
pub fn begin_capture_to_graph(stream: Handle, real: impl FnOnce() -> Status) -> Status {
    let status = begin_capture(real);
    if let Some(mut process) = (status == SUCCESS).then(process::write).flatten() {
        process.captures_to_graphs.insert(stream);
    }
    status
}

/// `cuStreamEndCapture`, which also ends a capture that it reports as broken. Says whether its graph is new.
pub fn end_capture(stream: Handle, real: impl FnOnce() -> Status) -> (Status, bool) {
    let Some(mut process) = is_active(0).and_then(|_| process::write()) else {
        return (real(), true);
    };
    let (was_captured, status) = (is_captured(stream), real());
    let has_ended = was_captured && !is_captured(stream);
    process.open_captures = process.open_captures.saturating_sub(has_ended.into());
    (status, !(has_ended && process.captures_to_graphs.remove(&stream)))
}

/// A stream that cannot be asked counts as captured, so that the driver gives the error.
pub fn is_captured(stream: Handle) -> bool {
    // SAFETY: it writes a status, and the driver checks the handle.
    fetch::<c_int>(|out| unsafe { real!(cuStreamIsCapturing(stream, out)) }) != Some(0)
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
    let Some(process) = process::read_if_used().filter(|it| it.open_captures == 0) else {
        return false;
    };
    let trim = |it: &DeviceState| it.trim() | it.pinned.trim().is_ok_and(|bytes| bytes > 0);
    process.devices.iter().map(trim).fold(false, |any, it| any | it)
}

/// Frees all that a context's end would, while the context is still there.
fn close(process: &mut Process, ordinal: c_int) {
    let Some(index) = process.devices.iter().position(|it| it.ordinal == ordinal) else { return };
    let state = process.devices.swap_remove(index);
    let device = state.device().clone();
    // After a failure the context is lost, and its work with it.
    let _ = device.synchronize();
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

/// Whether a device's primary context exists. It is `None` before the driver has started.
pub fn is_active(ordinal: c_int) -> Option<bool> {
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
