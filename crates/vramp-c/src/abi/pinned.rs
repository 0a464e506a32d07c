use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::write_sized;
use crate::counters::HostStats;
use crate::handles::{CUstream, raw};
use crate::pinned::{self, with_stats};
use crate::process::{check_not_forked, state_of};
use crate::status::{Status, guarded};

/// Allocates pinned host memory on the NUMA node nearest `device`. Every device can use it, and
/// forked children share it. It is aligned to 512 bytes, and from 4,096 bytes up to that.
///
/// It returns null for zero bytes, and on failure: see `vramp_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_malloc(size: usize, device: c_int) -> *mut c_void {
    let mut ptr = null_mut();
    if size > 0 {
        guarded(|| pinned::alloc(state_of(device)?.cache(), size).map(|it| ptr = it.cast()));
    }
    ptr
}

/// Frees it after the work of the streams recorded for it. It never waits, and null does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_free(ptr: *mut c_void) -> Status {
    guarded(|| {
        if ptr.is_null() || check_not_forked().is_err() {
            return Ok(());
        }
        pinned::free(ptr.cast())
    })
}

/// Gives the start and the size of the pinned block that `ptr` points into. Either place may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_host_find(
    ptr: *const c_void,
    start: *mut *mut c_void,
    size: *mut usize,
) -> Status {
    guarded(|| {
        let (_, block) = pinned::find(ptr.cast())?;
        // SAFETY: the caller passes null, or places for them.
        let (start, size) = unsafe { (start.as_mut(), size.as_mut()) };
        if let Some(start) = start {
            *start = block.cast();
        }
        if let Some(size) = size {
            *size = block.len();
        }
        Ok(())
    })
}

/// As `vramp_record_stream`, for the pinned block that `ptr` points into. Call it for each copy that
/// may be unfinished at the free. During a capture, the graph keeps the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_host_record_stream(
    ptr: *const c_void,
    device: c_int,
    stream: CUstream,
) -> Status {
    guarded(|| {
        if ptr.is_null() {
            return Ok(());
        }
        let (cache, block) = pinned::find(ptr.cast())?;
        // SAFETY: the caller's stream is live.
        pinned::record_use(cache, block.cast(), &unsafe {
            state_of(device)?.name_stream(raw(stream))
        }?)
    })
}

/// Unpins all idle host memory. That waits for the whole device, and is refused during a capture.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_trim() -> Status {
    guarded(|| check_not_forked().and_then(|()| pinned::trim()))
}

/// Fills in the statistics of pinned memory, of which the caller has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_host_get_stats(stats: *mut HostStats, size: usize) -> Status {
    guarded(|| {
        check_not_forked()?;
        // SAFETY: the caller has that many bytes.
        unsafe { write_sized(with_stats(|stats| *stats), stats, size) }
    })
}

/// Lowers each of their peaks to its present value.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_reset_peaks() -> Status {
    change_stats(HostStats::reset_peaks)
}

/// Sets each of their totals to zero.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_reset_totals() -> Status {
    change_stats(HostStats::reset_totals)
}

fn change_stats(change: fn(&mut HostStats)) -> Status {
    guarded(|| check_not_forked().map(|()| with_stats(change)))
}
