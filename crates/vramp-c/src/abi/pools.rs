use std::ffi::{c_int, c_void};

use graph_pool::framework::{self, Framework, PoolName};

use super::{put, required};
use crate::handles::{CUstream, PoolId, raw};
use crate::layouts::Layout;
use crate::process::{if_used, state_of};
use crate::status::{Status, guarded};

/// Says whether an allocation on `stream`, by the calling thread, goes to the pool.
pub type StreamFilter = Option<unsafe extern "C" fn(data: *mut c_void, stream: CUstream) -> bool>;

/// Disposes of a callback's data.
pub type Destructor = Option<unsafe extern "C" fn(data: *mut c_void)>;

/// Is shown one live block.
pub type BlockVisitor =
    Option<unsafe extern "C" fn(data: *mut c_void, ptr: *mut c_void, size: usize)>;

/// What the caller's callbacks are given, and what disposes of it.
pub(super) struct CallbackData {
    pub ptr: *mut c_void,
    pub destroy: Destructor,
}

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for CallbackData {}
// SAFETY: as above.
unsafe impl Sync for CallbackData {}

impl Drop for CallbackData {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: whoever passed it vouches for it, and it is called once.
            unsafe { destroy(self.ptr) };
        }
    }
}

pub(super) fn on_device(
    device: c_int,
    call: impl FnOnce(&Framework) -> framework::Result<()>,
) -> Status {
    guarded(|| Ok(call(&state_of(device)?.framework)?))
}

/// Calls `announce` with the stream, and with whether it is registered.
///
/// # Safety
/// The stream must be live for as long as `announce` keeps it.
unsafe fn on_capture(
    (device, stream): (c_int, CUstream),
    announce: impl FnOnce(&Framework, gpu_sys::Stream, bool) -> framework::Result<()>,
) -> Status {
    guarded(|| {
        let state = state_of(device)?;
        let raw = state.device().stream_as_meant(raw(stream));
        // SAFETY: passed on to the caller.
        let origin = unsafe { state.device().borrow_stream_of_any_context(raw, None) }?;
        Ok(announce(&state.framework, origin, state.streams.is_registered(raw))?)
    })
}

fn collect(device: c_int, chosen: impl Fn(PoolName) -> bool) -> Status {
    guarded(|| Ok(if_used(device)?.map_or(Ok(()), |it| it.framework.collect_pools(chosen))?))
}

/// Makes a pool, or adds a user to the one with this id.
///
/// A pool's addresses stay valid while it has a user, also after their blocks are freed. A freed
/// block is reused only in that pool, and on the stream that it was allocated on. So graphs that
/// share a pool and a stream share their scratch, and must not run side by side.
///
/// Unregistered streams are an exception, once one of the pool's is found to have been destroyed. From
/// then on, when a new one allocates, the idle memory of the others may be released or go to a new
/// stream, until they allocate again. A stream keeps its memory if it allocated in a capture, or had
/// a live block during an announced one.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_retain(device: c_int, pool: PoolId) -> Status {
    on_device(device, |it| it.retain_pool(pool.into()))
}

/// Takes away a user. After the last, the pool's memory stays mapped until it is collected, or
/// until a trim or a shortage, since other graphs may use its blocks. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_release(device: c_int, pool: PoolId) -> Status {
    on_device(device, |it| it.release_pool(pool.into()))
}

/// As a trim, for the memory of released pools alone.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_collect_pools(device: c_int) -> Status {
    collect(device, |_| true)
}

/// The same for one of them. It does nothing for a pool that still has a user, or never had one.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_collect(device: c_int, pool: PoolId) -> Status {
    collect(device, |name| name == pool.into())
}

/// Announces a graph capture that is about to begin on `stream`, or has begun. The stream must live
/// until `vramp_end_capture`. Each call needs an end of its own, and none routes allocations.
///
/// Meanwhile no trim releases anything, and a shortage spares what has been freed since. With
/// `reuse:finished` every capture must be announced, or a call to this library may break it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_begin_capture(device: c_int, stream: CUstream) -> Status {
    // SAFETY: that is the caller's promise.
    unsafe { on_capture((device, stream), Framework::begin_capture) }
}

/// Ends that announcement. Call it after the capture has ended, even if that failed.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_end_capture(device: c_int, stream: CUstream) -> Status {
    on_device(device, |it| it.end_capture(it.device().stream_as_meant(raw(stream))))
}

/// Sets whether allocations in an announced capture read its graph's edges, so that blocks with
/// recorded streams are reused sooner. It is off at first. While it is on, the streams of one capture
/// must get their work from one thread at a time, since the driver does not lock a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_set_reads_graph_edges(device: c_int, reads: bool) -> Status {
    // SAFETY: that is the caller's promise.
    guarded(|| state_of(device).map(|it| unsafe { it.framework.set_reads_graph_edges(reads) }))
}

/// Gives the number of its users, which is zero if there is no such pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_get_users(
    device: c_int,
    pool: PoolId,
    users: *mut u64,
) -> Status {
    let count = || Ok(if_used(device)?.map_or(0, |state| state.framework.pool_users(pool.into())));
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(users, count) })
}

/// Sets whether a request that the cache has to refuse is tried in this pool.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_set_lending(device: c_int, pool: PoolId, lends: bool) -> Status {
    on_device(device, |it| it.set_lending(pool.into(), lends))
}

/// As `vramp_begin_capture`, until `vramp_pool_end`. Allocations on the stream, and on streams that
/// join the capture, come from the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_begin_capture(
    device: c_int,
    pool: PoolId,
    stream: CUstream,
) -> Status {
    // SAFETY: that is the caller's promise.
    unsafe {
        on_capture((device, stream), |it, origin, is_registered| {
            it.route_capture(pool.into(), origin, is_registered)
        })
    }
}

/// Sends the allocations that `filter` accepts to the pool, until `vramp_pool_end`. Of several
/// pools, the one begun last is asked first.
///
/// Both callbacks run on any thread. `destroy` may be null, and is also called after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_begin_filter(
    device: c_int,
    pool: PoolId,
    filter: StreamFilter,
    data: *mut c_void,
    destroy: Destructor,
) -> Status {
    guarded(|| {
        let (data, filter) = (CallbackData { ptr: data, destroy }, required(filter)?);
        let accepts = Box::new(move |stream: gpu_sys::RawStream| {
            // The closure must own all of it, and not only the pointer.
            let data = &data;
            // SAFETY: whoever opened the route vouches for the filter.
            unsafe { filter(data.ptr, stream.as_ptr().cast()) }
        });
        Ok(state_of(device)?.framework.route_filtered(pool.into(), accepts)?)
    })
}

/// Ends either. Call it after the capture has ended, even if that failed.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_end(device: c_int, pool: PoolId) -> Status {
    on_device(device, |it| it.close_route(pool.into()))
}

/// Shows the live blocks of a pool, or of the cache, in address order, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_visit_blocks(
    device: c_int,
    pool: PoolId,
    visit: BlockVisitor,
    data: *mut c_void,
) -> Status {
    guarded(|| {
        let (visit, state) = (required(visit)?, if_used(device)?);
        for (ptr, size) in state.into_iter().flat_map(|state| state.blocks_in(pool.into())) {
            // SAFETY: the caller vouches for the visitor.
            unsafe { visit(data, ptr as _, size) };
        }
        Ok(())
    })
}

/// Saves which blocks of a pool are live. The layout keeps the pool's memory until it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_layout_save(
    device: c_int,
    pool: PoolId,
    layout: *mut *mut Layout,
) -> Status {
    let save = || Ok(Box::into_raw(Box::new(Layout::save(state_of(device)?, pool.into())?)));
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(layout, save) })
}

/// Frees the pool's blocks that are not in the layout, and makes those that are in it live again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_layout_restore(layout: *const Layout) -> Status {
    // SAFETY: the caller passes a live layout, and keeps the rules for pools.
    guarded(|| unsafe { required(layout.as_ref())?.restore() })
}

/// Destroys a layout. Null does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_layout_destroy(layout: *mut Layout) {
    guarded(|| {
        // SAFETY: it came from `vramp_layout_save`, and is not used again.
        drop((!layout.is_null()).then(|| unsafe { Box::from_raw(layout) }));
        Ok(())
    });
}
