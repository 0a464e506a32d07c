//! The cache of pinned memory.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use gpu_sys::sync::Timeline;
use gpu_sys::{Device, PointerTable};

use crate::buffer::{OwnedBlock, Owner};
use crate::error::check_not_forked;
use crate::pool::{Closing, MayBlock, Pool};
use crate::source::Source;
use crate::{ALIGNMENT, Binding, Config, Host, PinnedBuffer, Refused, Result, Stats};

/// Pinned memory with one placement, which every device of its driver can use.
///
/// Clones share it, on any thread. Buffers may outlive it. Unpinning waits for the GPU, so what it
/// holds when it is dropped is released by [`Device::synchronize`] or by another cache that the
/// system has refused memory, unless a [`trim`](Self::trim) came first.
#[derive(Clone)]
pub struct PinnedCache(Arc<Shared>);

struct Shared {
    pool: Arc<Pool>,
    /// It is large, so the first raw block makes it.
    raw_blocks: OnceLock<PointerTable<RawBlock>>,
}

/// A block that foreign code knows by its pointer.
pub(crate) struct RawBlock {
    pub owned: OwnedBlock,
    /// The unnamed streams that use it.
    pub timelines: Vec<Arc<Timeline>>,
}

impl PinnedCache {
    /// A cache on the node nearest `device`, where that can be arranged.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_config(device, Config::new())
    }

    /// A cache with these settings. It pins nothing yet, but a placement that is impossible fails here.
    pub fn with_config(device: &Device, config: Config) -> Result<Self> {
        check_not_forked(device.origin())?;
        let pool = Pool::new(Source::new(device, &config)?, config);
        Ok(Self(Arc::new(Shared { pool, raw_blocks: OnceLock::new() })))
    }

    /// The device that it was made for.
    pub fn device(&self) -> &Device {
        &self.pool().source.device
    }

    /// The machine that its memory comes from.
    pub fn host(&self) -> &Host {
        &self.pool().source.host
    }

    /// How its latest memory was bound, and why if that is not as asked.
    pub fn binding(&self) -> Binding {
        if self.pool().origin.is_forked() {
            Binding::default()
        } else {
            self.pool().source.binding()
        }
    }

    /// Allocates `len` elements, which hold zeros or what an earlier buffer left there.
    ///
    /// It waits for the GPU only when memory is short: first for the copies of dropped buffers, at
    /// most [`max_wait`](Config::max_wait), and then to unpin idle memory.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.alloc_with(len, MayBlock::Yes)
    }

    /// Allocates `len` elements that are zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let mut buffer = self.alloc(len)?;
        buffer.write()?.fill(T::zeroed());
        Ok(buffer)
    }

    /// Allocates a copy of `src`.
    #[track_caller]
    pub fn alloc_copy<T: Pod>(&self, src: &[T]) -> Result<PinnedBuffer<T>> {
        let mut buffer = self.alloc(src.len())?;
        buffer.write()?.copy_from_slice(src)?;
        Ok(buffer)
    }

    /// Pins a vector where it is. [`PinnedBuffer::unregister`] gives it back, and so does a failure.
    ///
    /// If the buffer is dropped instead, the vector stays pinned until a trim or a shortage.
    #[track_caller]
    pub fn register<T: Pod + Send + Sync>(
        &self,
        mut vec: Vec<T>,
    ) -> Result<PinnedBuffer<T>, Refused<Vec<T>>> {
        let elements = NonNull::from(&mut vec[..]);
        // SAFETY: the elements do not move with the vector, and nothing else can reach them.
        unsafe { self.register_raw(elements, vec) }
    }

    /// As [`register`](Self::register), for any memory that `owner` keeps, such as a shared mapping.
    ///
    /// # Safety
    /// `elements` must be aligned, initialised and writable, and stay so at that address until
    /// `owner` is dropped or given back. Meanwhile only the buffer may use them.
    #[track_caller]
    pub unsafe fn register_raw<T: Pod, O: Any + Send + Sync>(
        &self,
        elements: NonNull<[T]>,
        owner: O,
    ) -> Result<PinnedBuffer<T>, Refused<O>> {
        let bytes = NonNull::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>());
        let owner = Arc::new(owner);
        // SAFETY: passed on to the caller.
        let owned = unsafe { OwnedBlock::register(self.pool(), bytes, &(owner.clone() as Owner)) };
        owned.map(|owned| PinnedBuffer::new(owned, elements.len())).map_err(|error| {
            Refused::new(
                error,
                Arc::into_inner(owner).expect("a failed registration keeps nothing"),
            )
        })
    }

    /// Unpins and frees all idle memory, and says how many bytes that was.
    ///
    /// It waits for the copies of dropped buffers, at most [`max_wait`](Config::max_wait). Unpinning
    /// then waits for all work on the device, and stalls other threads' launches meanwhile. That is
    /// refused during an announced capture and under a [`FreeGuard`](gpu_sys::FreeGuard).
    pub fn trim(&self) -> Result<usize> {
        check_not_forked(self.pool().origin).and_then(|()| self.pool().trim())
    }

    /// Whether `address` lies in memory that it has pinned for its buffers, in use or not.
    pub fn holds(&self, address: usize) -> bool {
        !self.pool().origin.is_forked() && self.pool().holds(address)
    }

    /// Its memory now. In a forked child all is zero.
    pub fn stats(&self) -> Stats {
        if self.pool().origin.is_forked() { Stats::default() } else { self.pool().stats() }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn alloc_with<T: Pod>(
        &self,
        len: usize,
        may_block: MayBlock,
    ) -> Result<PinnedBuffer<T>> {
        const { assert!(align_of::<T>() <= ALIGNMENT, "the element's alignment is too high") };
        let owned = OwnedBlock::alloc(self.pool(), len.saturating_mul(size_of::<T>()), may_block)?;
        Ok(PinnedBuffer::new(owned, len))
    }

    #[inline(always)]
    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(crate) fn raw_blocks(&self) -> &OnceLock<PointerTable<RawBlock>> {
        &self.0.raw_blocks
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.pool.origin.is_forked() {
            // Another thread may have been changing them.
            std::mem::forget(std::mem::take(&mut self.raw_blocks));
        }
        self.pool.source.device.defer(Closing::new(self.pool.clone()));
    }
}

impl fmt::Debug for PinnedCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedCache({:?}, {})", self.device(), self.binding())
    }
}
