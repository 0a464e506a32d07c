//! The way from an allocation in a capture to its graph pool, and from a buffer back to that pool.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use gpu_sys::lock::{RwLock, rank};
use gpu_sys::sync::{SyncPoint, Timeline};
use gpu_sys::{CaptureId, DevicePtr, OpenCapture, Stream, StreamId};

use super::keep_alive::{GraphRef, KeepAlive};
use crate::error::Result;
use crate::request::BlockRequest;
use crate::stats::PoolId;

thread_local!(static IS_PERSISTENT: Cell<bool> = const { Cell::new(false) });

/// Runs `body`, in which this thread's allocations during a capture are *persistent*.
///
/// Such a buffer comes from the cache and not from the graph's pool, so no graph's scratch aliases
/// it. The graph keeps it alive. Outside a capture this changes nothing.
pub fn persistent<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_PERSISTENT.set(self.0);
        }
    }
    let _restore = Restore(IS_PERSISTENT.replace(true));
    body()
}

pub(crate) fn is_persistent() -> bool {
    IS_PERSISTENT.get()
}

/// Knows which of a device's captures allocate from which graph pool.
pub trait CaptureRouter: Any + Send + Sync {
    /// The capture's use of its pool, if it has one.
    fn session_of(&self, capture: &OpenCapture) -> Result<Option<Arc<dyn CaptureSession>>>;

    /// The streams on which such a capture is open, or about to be.
    fn routed_streams(&self) -> Vec<StreamId>;
}

/// One capture's use of a graph pool.
pub trait CaptureSession: Send + Sync {
    /// Places a block for one of the capture's streams.
    fn alloc(&self, request: &BlockRequest<'_>) -> Result<PoolBuffer>;

    /// Makes `later` wait for `earlier`, after which it may reuse what that has freed.
    fn wait(&self, later: &Stream, earlier: &Stream) -> Result<()>;

    /// A watch for a buffer from elsewhere that the graph uses.
    fn new_watch(&self) -> Arc<dyn LaunchWatch>;

    /// Whether the pool will launch the graph, and not other code.
    fn sees_launches(&self) -> bool;

    /// Makes the graph keep that buffer.
    fn keep(&self, buffer: Arc<GraphRef>);
}

/// While it lives, the launches of one graph pool are ordered with the streams of one buffer.
pub trait LaunchWatch: Send + Sync {
    /// Adds a stream.
    fn watch(&self, stream: &Stream);

    /// Removes one.
    fn unwatch(&self, stream: StreamId);

    /// Makes the pool's next launch wait for this work too.
    fn await_once(&self, work: &[SyncPoint]);

    /// Makes the pool's launches fail because the buffer sleeps, until it is set back or dropped.
    fn bar_launches(&self, is_barred: bool);

    /// Read-locked during a copy between the host and the buffer, which a launch on another stream
    /// must not overtake. Such a copy may take too long for the device's submit lock.
    fn host_copies(&self) -> Arc<RwLock<rank::HostCopies>>;
}

/// A block that a graph pool has placed, of which the cache makes a buffer.
#[allow(missing_debug_implementations, reason = "it only passes from one crate to the other")]
pub struct PoolBuffer {
    pub(crate) ptr: DevicePtr,
    pub(crate) len: usize,
    pub(crate) keep_alive: Arc<KeepAlive>,
    pub(crate) block: Box<dyn PoolBlock>,
}

impl PoolBuffer {
    /// # Safety
    /// The `len` bytes at `ptr` must stay mapped, and be this block's alone, until it is
    /// [freed](PoolBlock::free). The block must order its stream after their earlier users.
    pub unsafe fn new(
        ptr: DevicePtr,
        len: usize,
        keep_alive: Arc<KeepAlive>,
        block: Box<dyn PoolBlock>,
    ) -> Self {
        Self { ptr, len, keep_alive, block }
    }
}

/// What a buffer of a graph pool tells that pool.
pub trait PoolBlock: Any + Send + Sync {
    /// That pool.
    fn pool(&self) -> PoolId;

    /// The capture that allocated it, unless it comes from a framework or a saved layout.
    fn born_in(&self) -> Option<CaptureId>;

    /// A stream of that capture uses it from now on. `None` is one that cannot be named later.
    fn open_use(&self, stream: Option<&Stream>);

    /// The work that the `chosen` streams of that capture have been given so far is their last on
    /// it. Returns those streams.
    fn close_uses(&self, chosen: &dyn Fn(&Stream) -> bool) -> Vec<Stream>;

    /// Makes `stream`, which is its own and no longer captured, follow the pool's earlier launches.
    fn catch_up(&self, stream: &Stream) -> Result<()>;

    /// The work on its bytes that its stream may not follow yet.
    fn not_yet_followed(&self) -> Vec<SyncPoint>;

    /// Gives it back. `users` may have used it until now, and the last of them is its own stream.
    fn free(self: Box<Self>, users: &[(&Stream, &Arc<Timeline>)], past_uses: &[SyncPoint]);
}
