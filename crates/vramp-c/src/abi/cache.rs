use std::ffi::{CStr, c_char, c_int, c_void};

use gpu_sys::lock::CurrentThread;
use graph_pool::framework::Unannounced;

use super::{address, required, write_sized};
use crate::blocks::LiveBlock;
use crate::handles::{CUstream, PoolId, raw};
use crate::process::{self, if_used, opened, state_of};
use crate::status::{self, Result, Status, guarded, unknown};

/// A live block. Later versions may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct Block {
    /// The pointer that was returned.
    pub ptr: *mut c_void,
    /// The bytes that were asked for.
    pub size: usize,
    /// The bytes that it occupies.
    pub capacity: usize,
    /// The device's ordinal.
    pub device: c_int,
    /// The stream that it was allocated on. It may have been destroyed.
    pub stream: CUstream,
    /// Its pool, or zeros for the cache.
    pub pool: PoolId,
    /// How many of its bytes were placed in host memory, unless it is of a pool. `vramp_unspill` does not lower it.
    pub spilled_size: usize,
}

/// The code of this thread's latest failed call. A later success does not clear it.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_last_status() -> Status {
    status::last().0
}

/// Its message, which is valid until this thread's next failed call. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_last_error() -> *const c_char {
    status::last().1
}

/// Adds settings, written as in `VRAMP_CONF`, which overrides them. Once a device has been used it
/// takes only the empty text, which checks that variable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_configure(settings: *const c_char) -> Status {
    // SAFETY: the caller passes a C string.
    let text = || unsafe { CStr::from_ptr(settings) }.to_string_lossy();
    guarded(|| process::configure(&required((!settings.is_null()).then(text))?))
}

/// Allocates `size` bytes, aligned to 512, for work queued on `stream` from now on.
///
/// It returns null for zero bytes, and on failure: see `vramp_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_malloc(size: usize, device: c_int, stream: CUstream) -> *mut c_void {
    // SAFETY: the caller's stream is live.
    unsafe { malloc(size, device, stream, Unannounced::InOwnPool) }
}

/// As `vramp_malloc`, but a capture that nobody announced gets no pool of its own. It allocates from
/// its stream's cached memory, as under PyTorch, whether or not the stream is registered. It is
/// no different if the settings need captures announced, or the stream has an L2 access policy window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_malloc_cached(
    size: usize,
    device: c_int,
    stream: CUstream,
) -> *mut c_void {
    // SAFETY: the caller's stream is live.
    unsafe { malloc(size, device, stream, Unannounced::InCache) }
}

/// # Safety
/// The stream must be live during the call.
#[inline(never)]
unsafe fn malloc(
    size: usize,
    device: c_int,
    stream: CUstream,
    unannounced: Unannounced,
) -> *mut c_void {
    let mut ptr = 0;
    guarded(
        #[inline(always)]
        || {
            let hit = CurrentThread::with_index(
                #[inline(always)]
                // SAFETY: passed on to the caller.
                |thread| unsafe {
                    process::if_opened(device)?.alloc_if_hit(thread, size, raw(stream))
                },
            );
            // SAFETY: as above.
            ptr = hit
                .map_or_else(|| unsafe { malloc_slowly(size, device, stream, unannounced) }, Ok)?;
            Ok(())
        },
    );
    ptr as _
}

/// # Safety
/// As for `malloc`.
#[cold]
#[inline(never)]
unsafe fn malloc_slowly(
    size: usize,
    device: c_int,
    stream: CUstream,
    unannounced: Unannounced,
) -> Result<u64> {
    if size == 0 {
        return Ok(0);
    }
    // SAFETY: passed on to the caller.
    unsafe { state_of(device)?.alloc((size, None), raw(stream), unannounced) }
}

/// Frees a block after the work queued on the stream that it was allocated on, and on those
/// recorded for it. It never waits.
///
/// The pointer alone decides, so `stream` may have been destroyed. Null does nothing, and neither
/// does an unknown pointer, which `vramp_last_error` reports.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_free(ptr: *mut c_void, size: usize, device: c_int, stream: CUstream) {
    let _ = (size, device, stream);
    guarded(|| free(ptr));
}

/// As `vramp_free`, with a result.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_delete(ptr: *mut c_void) -> Status {
    guarded(|| free(ptr))
}

#[inline(always)]
fn free(ptr: *mut c_void) -> Result<()> {
    let is_known = ptr.is_null()
        || CurrentThread::with_index(
            #[inline(always)]
            |thread| matches!(process::blocks(), Some(blocks) if blocks.free(thread, address(ptr))),
        );
    if is_known { Ok(()) } else { Err(unknown(ptr)) }
}

/// Trims every device that has been used.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_empty_cache() {
    opened().for_each(|state| _ = vramp_trim(state.home.ordinal));
}

/// Returns a device's idle memory to the driver, that of released pools too. If there is any, it
/// waits for queued work, at most `max_wait_ms`. During an announced capture it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_trim(device: c_int) -> Status {
    guarded(|| if_used(device)?.map_or(Ok(()), |state| state.trim()))
}

/// Waits until the traces that are being recorded have every call so far. A normal exit does so too.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_flush_recording() -> Status {
    guarded(|| opened().try_for_each(|state| Ok(state.cache().flush_recording()?)))
}

/// Promises that `stream` lives until it is unregistered, which gives it the fast path.
///
/// Registering it again does nothing. The default stream always is registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_register_stream(device: c_int, stream: CUstream) -> Status {
    // SAFETY: that is the caller's promise.
    guarded(|| unsafe { state_of(device)?.streams.register(raw(stream)) })
}

/// Takes that back. It fails with `VRAMP_STATUS_IN_USE` while a block or a pool that used the stream
/// is alive, and may wait as a trim does. No other thread may use the stream meanwhile.
///
/// Once its work has finished, its idle memory goes to a stream that is registered later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_unregister_stream(device: c_int, stream: CUstream) -> Status {
    // SAFETY: a registered stream is live.
    guarded(|| if_used(device)?.map_or(Ok(()), |it| unsafe { it.unregister(raw(stream)) }))
}

/// Says that an unregistered stream gets no more work. Call it just before destroying the stream.
///
/// Once its work has finished, the next unregistered stream that the library meets takes over its
/// memory, in pools too. So no graph may name its freed blocks in the cache after that. Without
/// this call, that memory stays idle until a trim or a shortage. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_end_stream(device: c_int, stream: CUstream) -> Status {
    // SAFETY: the caller's stream is live.
    guarded(|| if_used(device)?.map_or(Ok(()), |it| unsafe { it.streams.end(raw(stream)) }))
}

/// Keeps the block that starts at `ptr` from being reused before the work that `stream`, of `device`,
/// has been given by the time of the free. Null does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_record_stream(
    ptr: *mut c_void,
    device: c_int,
    stream: CUstream,
) -> Status {
    guarded(|| {
        if ptr.is_null() {
            return Ok(());
        }
        let state = state_of(device)?;
        // SAFETY: the caller's stream is live.
        let is_known =
            state.record_use(address(ptr), &unsafe { state.name_stream(raw(stream)) }?)?;
        if is_known { Ok(()) } else { Err(unknown(ptr)) }
    })
}

/// Describes the live block that `ptr` points into, in the caller's `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_find(ptr: *const c_void, block: *mut Block, size: usize) -> Status {
    // SAFETY: the caller has that many bytes.
    guarded(|| unsafe { write_sized(find(ptr)?, block, size) })
}

pub(super) fn find(ptr: *const c_void) -> Result<Block> {
    process::check_not_forked()?;
    let describe = |it: &mut LiveBlock| Block {
        ptr: it.buffer.ptr() as _,
        size: it.len,
        capacity: it.buffer.capacity(),
        device: it.home.ordinal,
        stream: it.stream.as_ptr().cast(),
        pool: it.pool().into(),
        spilled_size: it.buffer.spilled_at_birth(),
    };
    let found =
        process::blocks().and_then(|it| it.live.around(address(ptr), |it| it.len, describe));
    found.ok_or_else(|| unknown(ptr))
}

/// Never reserves more than `bytes` on the device from now on, over the cache and all pools.
/// `SIZE_MAX` lifts that. A `limit` in the settings holds besides.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_limit(device: c_int, bytes: usize) -> Status {
    guarded(|| {
        state_of(device).map(|it| it.cache().set_limit((bytes < usize::MAX).then_some(bytes)))
    })
}

/// Lets work on `accessor` use all memory of `device`, now and later. With a strategy other than
/// `paged`, CUDA's own peer access does that. It fails with `VRAMP_STATUS_UNSUPPORTED` if the hardware
/// has no such access.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_allow_peer(device: c_int, accessor: c_int) -> Status {
    guarded(|| Ok(state_of(device)?.device().allow_peer(state_of(accessor)?.device())?))
}

/// Sets how many bytes of the device the library leaves free for other code, beyond the setting `headroom`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_headroom(device: c_int, bytes: usize) -> Status {
    guarded(|| state_of(device).map(|state| state.cache().set_headroom(bytes)))
}
