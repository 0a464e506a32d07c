//! Bare pointers, for foreign code.

use std::sync::Arc;

use gpu_sys::DevicePtr;

use crate::buffer::Buffer;
use crate::cache::DeviceCache;
use crate::error::{ErrorKind, Result};
use crate::instance::Instance;
use crate::scoped::{self, Scope, Stack};

thread_local!(static CURRENT: Stack<Instance> = const { Stack::new() });

/// A block from [`DeviceCache::raw_alloc`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawBlock {
    /// The pointer that was returned.
    pub base: DevicePtr,
    /// The bytes asked for.
    pub len: usize,
}

impl RawBlock {
    /// For the crate `graph-pool` alone.
    #[doc(hidden)]
    pub fn new(base: DevicePtr, len: usize) -> Self {
        Self { base, len }
    }
}

/// Keeps a stream [current](Instance::make_current) on this thread.
#[derive(Debug)]
#[must_use = "the stream is current only while the guard lives"]
pub struct CurrentGuard {
    _scope: Scope<Instance>,
}

impl Instance {
    /// Makes its stream the one that [`raw_alloc`](DeviceCache::raw_alloc) uses on this thread and
    /// device, until the guard is dropped.
    pub fn make_current(&self) -> CurrentGuard {
        CurrentGuard { _scope: scoped::push(&CURRENT, self.clone()) }
    }
}

impl DeviceCache {
    /// Allocates on the thread's [current](Instance::make_current) stream, or with none on the
    /// default stream. Zero bytes give null.
    ///
    /// The block lives until [`raw_delete`](Self::raw_delete), or until the last clone of the cache
    /// and of its named pools is dropped.
    #[track_caller]
    pub fn raw_alloc(&self, len: usize) -> Result<DevicePtr> {
        self.check_not_forked()?;
        if len == 0 {
            return Ok(0);
        }
        let instance = match scoped::latest(&CURRENT, |it| it.stream().device() == self.device()) {
            Some(current) if Arc::ptr_eq(&current.lease().pool, self.pool()) => current,
            Some(current) => self.instance(current.stream())?,
            None => self.default_instance()?,
        };
        let buffer = instance.alloc(len)?;
        let ptr = buffer.ptr();
        self.raw_blocks().insert(ptr, buffer);
        Ok(ptr)
    }

    /// Frees a block of this cache or its named pools, as dropping a buffer would. Null does nothing.
    ///
    /// Any pointer but the base of a live block is an error, and changes nothing.
    pub fn raw_delete(&self, ptr: DevicePtr) -> Result<()> {
        if ptr == 0 || self.device().origin().is_forked() {
            return Ok(());
        }
        let buffer = self.raw_blocks().remove(ptr);
        buffer.map(drop).ok_or_else(|| ErrorKind::UnknownPointer(ptr).into())
    }

    /// The live raw block that `ptr` points into.
    pub fn raw_block(&self, ptr: DevicePtr) -> Result<RawBlock> {
        self.with_raw_block(ptr, |buffer| Ok(RawBlock { base: buffer.ptr(), len: buffer.len() }))
    }

    /// As [`Buffer::record_use`], for the whole raw block that `ptr` points into. Null does nothing.
    pub fn raw_record_use(&self, ptr: DevicePtr, other: &Instance) -> Result<()> {
        if ptr == 0 { Ok(()) } else { self.with_raw_block(ptr, |buffer| buffer.record_use(other)) }
    }

    fn with_raw_block<T>(
        &self,
        ptr: DevicePtr,
        body: impl FnOnce(&mut Buffer) -> Result<T>,
    ) -> Result<T> {
        self.check_not_forked()?;
        let outcome = self.raw_blocks().around(ptr, Buffer::len, body);
        outcome.unwrap_or_else(|| Err(ErrorKind::UnknownPointer(ptr).into()))
    }
}
