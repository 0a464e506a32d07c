//! The key to the parts of the cache that only vramp's other crates may touch.

use std::sync::Arc;

use gpu_sys::PointerTable;
use gpu_sys::sync::{SyncPoint, Timeline};

use crate::buffer::{Buffer, Fence};
use crate::cache::DeviceCache;
use crate::captures::PoolBlock;
use crate::instance::Instance;
use crate::pool::Pool;
use crate::typed::TypedBuffer;

/// Gives access to parts whose misuse frees memory that is in use. Safe code cannot make one.
#[derive(Clone, Copy, Debug)]
pub struct Internals(());

impl Internals {
    /// # Safety
    /// The holder must free no block that is in use, must advance no timeline past unfinished work,
    /// and must not pass what it gets from here to its own users.
    pub const unsafe fn new() -> Self {
        Self(())
    }

    /// The pool behind a cache.
    #[inline]
    pub fn pool(self, cache: &DeviceCache) -> &Arc<Pool> {
        cache.pool()
    }

    /// The raw blocks of a cache and its named pools.
    pub fn raw_blocks(self, cache: &DeviceCache) -> &PointerTable<Buffer> {
        cache.raw_blocks()
    }

    /// The clock by which an instance's frees are stamped.
    pub fn timeline(self, instance: &Instance) -> &Arc<Timeline> {
        instance.timeline()
    }

    /// The work of all streams that may have used a buffer so far.
    pub fn all_uses(self, buffer: &Buffer) -> impl Iterator<Item = SyncPoint> {
        buffer.all_uses()
    }

    /// The bytes of a typed buffer. Work on them is not ordered with its other streams.
    pub fn untyped<T>(self, typed: &TypedBuffer<T>) -> &Buffer {
        typed.tracked.buffer()
    }

    /// The same, to declare uses.
    pub fn untyped_mut<T>(self, typed: &mut TypedBuffer<T>) -> &mut Buffer {
        typed.tracked.buffer_mut()
    }

    /// Notes that nothing will ever write a buffer, so that the graphs which read it may run side by side.
    pub fn freeze(self, buffer: &Buffer) {
        buffer.keep_alive().freeze();
    }

    /// The way back to a buffer's graph pool, if it is of one.
    pub fn pool_block(self, buffer: &Buffer) -> Option<&dyn PoolBlock> {
        buffer.pool_block()
    }

    /// The work that a fence stands for.
    pub fn points(self, fence: Fence) -> Vec<SyncPoint> {
        fence.into_points()
    }
}
