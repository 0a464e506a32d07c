//! Typed buffers of pinned memory.

mod guard;
mod owned;
mod view;

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_sys::sync::Access;
use gpu_sys::{DevicePtr, Stream};

use crate::order::BorrowKind;
use crate::{Completion, Location, Refused, Result};
pub(crate) use guard::check_same_len;
pub use guard::{ReadGuard, WriteGuard};
pub(crate) use owned::{OwnedBlock, Owner};
pub use view::{View, ViewMut};

/// An array of `T` in pinned memory.
///
/// It orders its own copies: one that conflicts with an earlier one waits for it on the GPU, and
/// [`read`](Self::read) and [`write`](Self::write) wait on the host. A drop never waits, and the
/// memory is not reused while a copy or a graph may use it.
///
/// # In a graph
/// The graph keeps the memory of a captured copy. If `gpu-sys` launches that, each launch counts as
/// the copy, and is refused while a guard conflicts with it. Launches by other code cannot be seen,
/// so conflicting guards are refused until that graph is destroyed.
pub struct PinnedBuffer<T> {
    pub(crate) owned: OwnedBlock,
    len: usize,
    elements: PhantomData<T>,
}

impl<T> PinnedBuffer<T> {
    /// The block must hold exactly `len` elements, and be aligned for them.
    #[inline(always)]
    pub(crate) fn new(owned: OwnedBlock, len: usize) -> Self {
        Self { owned, len, elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first element. Nothing waits for an access through this pointer, or makes it wait: see
    /// [`record_use`](Self::record_use) and [`completion`](Self::completion).
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.owned.as_ptr().cast()
    }

    /// Asks the kernel where its pages are.
    pub fn location(&self) -> Location {
        let elements = std::ptr::slice_from_raw_parts(self.as_ptr(), self.len);
        self.owned.pool().map(|pool| pool.source.host.locate(elements)).unwrap_or_default()
    }

    /// The end of all its copies that are queued so far, and of the launches that contain one.
    pub fn completion(&self) -> Result<Completion> {
        let (Some(pool), Some(usage)) = (self.owned.usable_pool()?, self.owned.usage()) else {
            return Ok(Completion::DONE);
        };
        Ok(Completion::new(usage.conflicts(Access::Write, BorrowKind::Shared), pool.origin))
    }

    /// Treats the work that `queue` puts on `stream` as a copy into the buffer. This is for kernels
    /// and libraries that take its address, which `queue` is given. Meanwhile a graph that copies
    /// the buffer can be launched only on `stream`.
    pub fn record_use<R>(&mut self, stream: &Stream, queue: impl FnOnce(*mut T) -> R) -> Result<R> {
        let Some(usage) = self.owned.usage_on(stream)? else { return Ok(queue(self.as_ptr())) };
        usage.around(stream, || queue(self.as_ptr()))
    }

    /// Unpins [registered](crate::PinnedCache::register) memory, and gives back its owner, whose
    /// type is `O`. This waits for the buffer's copies, and then for all work on the cache's device.
    pub fn unregister<O: Any + Send + Sync>(mut self) -> Result<O, Refused<Self>> {
        match self.owned.unregister() {
            Ok(owner) => {
                Ok(Arc::into_inner(owner).expect("only the registration shared the owner"))
            }
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// All its elements, to read.
    pub fn as_view(&self) -> View<'_, T> {
        View::of(self)
    }

    /// All its elements, to write.
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self)
    }

    /// Some of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.as_view().slice(range)
    }

    /// Some of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.as_view_mut().into_slice(range)
    }

    /// Waits for the copies into it, and opens it for the host to read.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.as_view().read()
    }

    /// Waits for all its copies, and opens it for the host to write.
    pub fn write(&mut self) -> Result<WriteGuard<'_, T>> {
        WriteGuard::open(self.as_view_mut())
    }

    /// Queues a copy of it to `dst`.
    ///
    /// # Safety
    /// The device's side must meet the conditions on [`Stream`]. The host's side is looked after.
    pub unsafe fn upload(&self, stream: &Stream, dst: DevicePtr) -> Result<Completion> {
        // SAFETY: passed on to the caller.
        unsafe { self.as_view().upload(stream, dst) }
    }

    /// Queues a copy from `src` that fills it.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    pub unsafe fn download(&mut self, stream: &Stream, src: DevicePtr) -> Result<Completion> {
        // SAFETY: passed on to the caller.
        unsafe { self.as_view_mut().download(stream, src) }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} elements at {:p})", self.len, self.as_ptr())
    }
}
