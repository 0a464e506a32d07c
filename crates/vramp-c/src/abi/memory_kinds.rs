use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use device_cache::graphs::internal::FixedRange;
use gpu_sys::{DevicePtr, SegmentSource};
use graph_pool::framework::Unannounced;

use super::pools::{CallbackData, Destructor, on_device};
use super::{address, put, required, slice_of};
use crate::blocks::LiveBlock;
use crate::handles::{CUstream, PoolId, raw};
use crate::process::{self, state_of};
use crate::status::{Status, guarded, unknown};

/// Gives `size` bytes of device memory, aligned to 256, or null if it has none.
pub type SegmentAlloc = Option<unsafe extern "C" fn(data: *mut c_void, size: usize) -> *mut c_void>;

/// Takes them back. No work uses them any more.
pub type SegmentFree =
    Option<unsafe extern "C" fn(data: *mut c_void, ptr: *mut c_void, size: usize)>;

/// Some addresses. It will never gain a field, since it comes in arrays.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Range {
    /// The first of them.
    pub ptr: *mut c_void,
    /// How many they are.
    pub size: usize,
}

struct Source {
    alloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
    data: CallbackData,
}

// SAFETY: whoever set the source vouches for it.
unsafe impl SegmentSource for Source {
    fn alloc(&self, len: usize) -> Option<DevicePtr> {
        // SAFETY: as above.
        Some(address(unsafe { (self.alloc)(self.data.ptr, len) })).filter(|&ptr| ptr != 0)
    }

    unsafe fn free(&self, ptr: DevicePtr, len: usize) {
        // SAFETY: as above.
        unsafe { (self.free)(self.data.ptr, ptr as _, len) }
    }
}

impl Range {
    fn addresses(&self) -> std::ops::Range<DevicePtr> {
        address(self.ptr)..address(self.ptr).saturating_add(self.size as u64)
    }
}

/// Sets whether later blocks are plain memory from `cuMemAlloc`, in pools too, as `cuIpcGetMemHandle`
/// needs. Idle memory of the other kind stays until it is switched back, a trim or a shortage.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_set_plain(device: c_int, is_plain: bool) -> Status {
    on_device(device, |it| it.set_plain(is_plain))
}

/// Makes a pool that has not yet allocated get all its memory from `alloc`, in segments of 2 MiB for
/// blocks of up to 1 MiB, of 20 MiB for those under 10, and otherwise of a multiple of 2 MiB.
///
/// The library never reads, writes or joins a segment, and frees it only after the pool's last user
/// has gone. It counts against limits, but need not have memory behind it. The callbacks run on any
/// thread, with no lock held. `destroy` may be null, and is also called after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_set_source(
    device: c_int,
    pool: PoolId,
    alloc: SegmentAlloc,
    free: SegmentFree,
    data: *mut c_void,
    destroy: Destructor,
) -> Status {
    guarded(|| {
        let data = CallbackData { ptr: data, destroy };
        let source = Arc::new(Source { alloc: required(alloc)?, free: required(free)?, data });
        Ok(state_of(device)?.framework.set_source(pool.into(), source)?)
    })
}

/// Makes a pool that has not yet allocated give each block a whole segment: of its source, or else of
/// plain memory.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_set_unsplit(device: c_int, pool: PoolId) -> Status {
    on_device(device, |it| it.set_unsplit(pool.into()))
}

/// Gives the segment of the live block that `ptr` points into. It fails with
/// `VRAMP_STATUS_UNSUPPORTED` if the block lies in mapped pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_find_segment(ptr: *const c_void, segment: *mut Range) -> Status {
    let find = || {
        process::check_not_forked()?;
        let segment_of = |it: &mut LiveBlock| it.segment();
        let found =
            process::blocks().and_then(|it| it.live.around(address(ptr), |it| it.len, segment_of));
        let is_mapped = || Status::Unsupported.because("the block lies in mapped pages");
        let range = found.ok_or_else(|| unknown(ptr))?.ok_or_else(is_mapped)?;
        Ok(Range { ptr: range.start as _, size: (range.end - range.start) as usize })
    };
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(segment, find) })
}

/// As `vramp_malloc_cached`, at `ptr`. That must be aligned to 512, and the stream must have that much
/// idle memory there, in the pool that the allocation goes to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_malloc_at(
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: CUstream,
) -> *mut c_void {
    let mut placed = null_mut();
    guarded(|| {
        if size == 0 || !ptr.addr().is_multiple_of(512) {
            return Err(Status::InvalidArgument
                .because("the size is zero, or the address not aligned to 512"));
        }
        let (at, unannounced) = (Some(address(ptr)), Unannounced::InCache);
        // SAFETY: the caller's stream is live.
        placed = unsafe { state_of(device)?.alloc((size, at), raw(stream), unannounced) }? as _;
        Ok(())
    });
    placed
}

/// Reserves the addresses of `reservation`, and maps new pages behind the `count` parts of it. They
/// become idle memory of `stream` in the pool, or with zeros in the cache. A failure leaves nothing.
///
/// So a process can have its blocks where the segments of an earlier one show them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_map_at(
    device: c_int,
    pool: PoolId,
    stream: CUstream,
    reservation: Range,
    parts: *const Range,
    count: usize,
    is_small: bool,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes that many.
        let parts = unsafe { slice_of(parts, count) }?;
        let (reservation, mapped) =
            (reservation.addresses(), parts.iter().map(Range::addresses).collect());
        let (state, fixed) =
            (state_of(device)?, FixedRange { reservation, mapped, is_for_small_blocks: is_small });
        // SAFETY: the caller's stream is live.
        let named = unsafe { state.name_stream(raw(stream)) }?;
        match state.framework.add_fixed(pool.into(), named.caller(), &fixed)? {
            true => Ok(()),
            false => {
                Err(Status::OutOfMemory
                    .because("the device or the limit has no room for those pages"))
            }
        }
    })
}
