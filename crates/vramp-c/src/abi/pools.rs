use std::ffi::{c_int, c_void};

use super::{CUstream, put, raw, required};
use crate::process::{memory, used_memory};
use crate::routes::Filter;
use crate::status::guarded;
use crate::{Layout, PoolId, Status};

/// Says whether an allocation on `stream`, by the calling thread, goes to the pool.
pub type StreamFilter = Option<unsafe extern "C" fn(data: *mut c_void, stream: CUstream) -> bool>;

/// Disposes of a callback's data.
pub type Destructor = Option<unsafe extern "C" fn(data: *mut c_void)>;

/// Is shown one live block.
pub type BlockVisitor =
    Option<unsafe extern "C" fn(data: *mut c_void, ptr: *mut c_void, size: usize)>;

/// Makes a pool, or adds a user to the one with this id.
///
/// A pool's addresses stay valid while it has a user, also after their blocks are freed. A freed
/// block is reused only in that pool, and on the stream that it was allocated on. So graphs that
/// share a pool and a stream share their scratch, and must not run side by side.
///
/// Once a stream has been destroyed and another with its handle allocates from the pool, the old
/// one's idle memory may be released, unless it had a live block during an announced capture.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_retain(device: c_int, pool: PoolId) -> Status {
    guarded(|| memory(device)?.retain_pool(pool))
}

/// Takes away a user. After the last, the pool's memory stays mapped until it is collected, or
/// until a trim or a shortage, since other graphs may use its blocks. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_release(device: c_int, pool: PoolId) -> Status {
    guarded(|| memory(device)?.release_pool(pool))
}

/// As a trim, for the memory of released pools alone.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_collect_pools(device: c_int) -> Status {
    guarded(|| used_memory(device)?.map_or(Ok(()), |memory| memory.collect_pools(|_| true)))
}

/// The same for one of them. It does nothing for a pool that still has a user, or never had one.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_collect(device: c_int, pool: PoolId) -> Status {
    guarded(|| used_memory(device)?.map_or(Ok(()), |it| it.collect_pools(|it| it.pool == pool)))
}

/// Announces a graph capture that is about to begin on `stream`, or has begun. The stream must live
/// until `vramp_end_capture`. Each call needs an end of its own, and none routes allocations.
///
/// Meanwhile no trim releases anything, and a shortage spares what has been freed since. With
/// `reuse:finished` every capture must be announced, or a call to this library may break it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_begin_capture(device: c_int, stream: CUstream) -> Status {
    // SAFETY: that is the caller's promise.
    guarded(|| unsafe { memory(device)?.begin_capture(raw(stream)) })
}

/// Ends that announcement. Call it after the capture has ended, even if that failed.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_end_capture(device: c_int, stream: CUstream) -> Status {
    guarded(|| memory(device)?.end_capture(raw(stream)))
}

/// Gives the number of its users, which is zero if there is no such pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_pool_get_users(
    device: c_int,
    pool: PoolId,
    users: *mut u64,
) -> Status {
    let count = || Ok(used_memory(device)?.map_or(0, |memory| memory.pool_users(pool)));
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(users, count) })
}

/// Sets whether a request that the cache has to refuse is tried in this pool.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_set_lending(device: c_int, pool: PoolId, lends: bool) -> Status {
    guarded(|| memory(device)?.set_lending(pool, lends))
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
    guarded(|| unsafe { memory(device)?.route_capture(pool, raw(stream)) })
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
        let filter = Filter { accepts: filter, destroy, data };
        required(filter.accepts)?;
        memory(device)?.route_filtered(pool, filter)
    })
}

/// Ends either. Call it after the capture has ended, even if that failed.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_pool_end(device: c_int, pool: PoolId) -> Status {
    guarded(|| memory(device)?.close_route(pool))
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
        let (visit, memory) = (required(visit)?, used_memory(device)?);
        for (ptr, size) in memory.into_iter().flat_map(|memory| memory.blocks_in(pool)) {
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
    let save = || Ok(Box::into_raw(Box::new(Layout::save(memory(device)?, pool)?)));
    // SAFETY: the caller passes a place for it.
    guarded(|| unsafe { put(layout, save) })
}

/// Frees the pool's blocks that are not in the layout, and makes those that are in it live again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_layout_restore(layout: *const Layout) -> Status {
    // SAFETY: the caller passes a live layout.
    guarded(|| required(unsafe { layout.as_ref() })?.restore())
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
