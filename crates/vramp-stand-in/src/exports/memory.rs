//! The calls that allocate, free or describe memory.

use std::ffi::{c_int, c_uint, c_void};

use vramp_run_log::{Call, Kind};

use crate::contexts::{self, with_room};
use crate::driver::{Handle, INVALID_VALUE, SUCCESS, Status, real};
use crate::pool_calls::{self, Access, PoolProperties};
use crate::{captures, log, memory, ordered, pinned, queries, shortcuts};

/// Serves a request for `len` bytes, whose pointer goes to `out`.
unsafe fn allocate(
    (call, kind): (Call, Option<Kind>),
    (out, len): (*mut u64, usize),
    serve: impl FnOnce() -> Option<Result<u64, Status>>,
    real: impl Fn() -> Status,
) -> Status {
    let serve = || {
        let served = if out.is_null() { None } else { serve() };
        Some(served?.map(|ptr| unsafe { out.write(ptr) }).err().unwrap_or(SUCCESS))
    };
    let kind = kind.filter(|_| len > 0);
    log::allocate((call, kind), serve, || with_room(real), || (unsafe { *out }, len))
}

/// `cuMemAllocAsync`, from the pool `named` if there is one.
#[inline(always)]
unsafe fn allocate_on(
    stream: Handle,
    named: Option<Handle>,
    (out, len): (*mut u64, usize),
    real: impl Fn() -> Status,
) -> Status {
    match if out.is_null() { None } else { unsafe { shortcuts::alloc(len, named, stream) } } {
        Some(ptr) => unsafe { out.write(ptr) },
        None => {
            return in_full(move || {
                // What a capture allocates belongs to its graph, and is no leak.
                let is_of_graph = log::has_sites() && captures::is_captured(stream);
                let call = (Call::StreamOrdered, (!is_of_graph).then_some(Kind::DeviceMemory));
                unsafe { allocate(call, (out, len), || ordered::alloc(len, named, stream), real) }
            });
        }
    }
    SUCCESS
}

/// Keeps the rest of a call out of the function that has its shortcut.
#[inline(never)]
fn in_full(call: impl FnOnce() -> Status) -> Status {
    call()
}

const PINNED: (Call, Option<Kind>) = (Call::Pinned, Some(Kind::PinnedMemory));

export! { real, meant;
    fn cuMemAlloc_v2(out: *mut u64, len: usize) {
        allocate((Call::Plain, Some(Kind::DeviceMemory)), (out, len), || memory::alloc(len), real)
    }
    fn cuMemAllocPitch_v2(out: *mut u64, pitch: *mut usize, width: usize, height: usize, element: c_uint) {
        let serve = || {
            let served = if pitch.is_null() { None } else { memory::alloc_pitched(width, height, element) };
            Some(served?.inspect(|it| pitch.write(it.1)).map(|it| it.0))
        };
        let len = width.saturating_mul(height);
        allocate((Call::Pitched, Some(Kind::DeviceMemory)), (out, len), serve, real)
    }
    fn cuMemAllocManaged(out: *mut u64, len: usize, flags: c_uint) {
        log::acquire(Kind::DeviceMemory, with_room(real), || (*out, len))
    }
    fn cuMemFree_v2(ptr: u64) {
        log::release(Kind::DeviceMemory, ptr, || memory::free(ptr).unwrap_or_else(real))
    }

    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: *mut u64, len: usize, stream: Handle) {
        allocate_on(meant(stream), None, (out, len), real)
    }
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        out: *mut u64, len: usize, pool: Handle, stream: Handle,
    ) {
        allocate_on(meant(stream), Some(pool), (out, len), real)
    }
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(ptr: u64, stream: Handle) {
        let stream = meant(stream);
        let free = move || ordered::free(ptr, stream).unwrap_or_else(real);
        match shortcuts::free(ptr, stream) {
            Some(()) => SUCCESS,
            None => in_full(move || log::release(Kind::DeviceMemory, ptr, free)),
        }
    }

    fn cuMemHostAlloc(out: *mut u64, len: usize, flags: c_uint) {
        allocate(PINNED, (out, len), || pinned::alloc(len, flags), real)
    }
    fn cuMemAllocHost_v2(out: *mut u64, len: usize) {
        allocate(PINNED, (out, len), || pinned::alloc(len, 0), real)
    }
    fn cuMemFreeHost(ptr: u64) {
        log::release(Kind::PinnedMemory, ptr, || pinned::free(ptr).unwrap_or_else(real))
    }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        let status = real();
        if let Some(free) = free.as_mut().filter(|_| status == SUCCESS) {
            // This opens the device, so that a limit shows before the first allocation too.
            contexts::with_current(|_, _| Some(()));
            *free = queries::free_bytes(*free).unwrap_or(*free);
        }
        status
    }
    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, ptr: u64) {
        let (ptr, facts) = queries::look_up(ptr);
        let status = real!(cuMemGetAddressRange_v2(start, len, ptr));
        if let Some(facts) = facts.filter(|_| status == SUCCESS) {
            start.as_mut().into_iter().for_each(|start| *start = facts.start);
            len.as_mut().into_iter().for_each(|len| *len = facts.len);
        }
        status
    }
    fn cuPointerGetAttribute(value: *mut u64, attribute: c_int, ptr: u64) {
        let (ptr, facts) = queries::look_up(ptr);
        match facts.and_then(|facts| facts.attribute(attribute)) {
            Some(_) if value.is_null() => INVALID_VALUE,
            Some(ours) => {
                value.write_unaligned(ours);
                SUCCESS
            }
            None => real!(cuPointerGetAttribute(value, attribute, ptr)),
        }
    }
    fn cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: *const *mut u64, ptr: u64) {
        let (ptr, facts) = queries::look_up(ptr);
        let status = real!(cuPointerGetAttributes(count, attributes, values, ptr));
        for index in (0..count as usize).filter(|_| status == SUCCESS) {
            if let Some(ours) = facts.and_then(|facts| facts.attribute(*attributes.add(index))) {
                (*values.add(index)).write_unaligned(ours);
            }
        }
        status
    }
    fn cuMemHostGetFlags(flags: *mut c_uint, ptr: u64) {
        let (ptr, facts) = queries::look_up(ptr);
        let status = real!(cuMemHostGetFlags(flags, ptr));
        if let Some(ours) = facts.and_then(|facts| facts.pinned_flags).filter(|_| status == SUCCESS) {
            flags.write(ours);
        }
        status
    }
    fn cuMemHostGetDevicePointer_v2(out: *mut u64, ptr: u64, flags: c_uint) {
        real!(cuMemHostGetDevicePointer_v2(out, queries::look_up(ptr).0, flags))
    }
    fn cuIpcGetMemHandle(handle: *mut c_void, ptr: u64) {
        real!(cuIpcGetMemHandle(handle, queries::export(ptr)))
    }

    fn cuMemPoolCreate(out: *mut Handle, properties: *const PoolProperties) {
        let status = real();
        if status == SUCCESS {
            pool_calls::add_pool(*out, *properties);
        }
        status
    }
    fn cuMemPoolDestroy(pool: Handle) { pool_calls::destroy_pool(pool, real) }
    fn cuDeviceSetMemPool(device: c_int, pool: Handle) { pool_calls::change_pools(real, |_| ()) }
    fn cuMemPoolSetAccess(pool: Handle, accesses: *const Access, count: usize) {
        let status = real();
        if status == SUCCESS && count > 0 {
            pool_calls::share_pool(pool, std::slice::from_raw_parts(accesses, count));
        }
        status
    }
    fn cuMemPoolGetAttribute(pool: Handle, attribute: c_int, value: *mut c_void) {
        pool_calls::after(real(), pool, |_, pool| queries::correct_pool_attribute(pool, attribute, value))
    }
    fn cuMemPoolSetAttribute(pool: Handle, attribute: c_int, value: *const c_void) {
        pool_calls::after(real(), pool, |_, pool| queries::set_pool_attribute(pool, attribute, value))
    }
    fn cuMemPoolTrimTo(pool: Handle, bytes: usize) {
        pool_calls::after(real(), pool, |process, pool| pool_calls::trim_pool(process, pool, bytes))
    }
}
