//! An owned block of device memory.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::{DevicePtr, Stream};
use vramp_placement::{Block, BlockId};

use crate::instance::Lease;
use crate::pool::ViewUses;
use crate::request::size_for;
use crate::shard::{Lingering, Shard};
use crate::timeline::Moment;
use crate::{Error, Instance, Result};

/// Device memory that returns to its cache when dropped. It never moves.
///
/// Work on the buffer's own stream may still be queued at the drop. Work on any other stream must
/// be declared with [`record_use`](Self::record_use). A drop, on any thread, never waits for the GPU.
pub struct Buffer {
    /// Kept alive by the shard for as long as it counts this buffer.
    lease: NonNull<Lease>,
    len: usize,
    holding: Holding,
}

/// A buffer's memory. It is flat, so that a hit keeps it in registers.
pub(crate) struct Holding {
    ptr: DevicePtr,
    /// The one block of a buffer that only its own stream uses. Unused if there is `general`.
    block: BlockId,
    general: Option<Box<General>>,
}

#[derive(Default)]
struct General {
    blocks: Vec<BlockId>,
    /// The view that joins the blocks, if the buffer is stitched.
    view: Option<Arc<ViewUses>>,
    other_users: Vec<Instance>,
}

impl Holding {
    #[inline(always)]
    pub fn block(block: Block) -> Self {
        Self { ptr: block.start, block: block.id, general: None }
    }

    pub fn empty() -> Self {
        Self { ptr: 0, block: BlockId::NONE, general: Some(Box::default()) }
    }

    /// Several blocks, which a view shows side by side from `ptr` on.
    pub fn stitched(ptr: DevicePtr, blocks: Vec<BlockId>, view: Arc<ViewUses>) -> Self {
        let general = General { blocks, view: Some(view), other_users: Vec::new() };
        Self { ptr, block: BlockId::NONE, general: Some(Box::new(general)) }
    }
}

// SAFETY: the pointer acts as a shared reference to a `Lease`, which is `Send` and `Sync`.
unsafe impl Send for Buffer where Lease: Send + Sync {}
// SAFETY: as above.
unsafe impl Sync for Buffer where Lease: Send + Sync {}

impl Buffer {
    /// # Safety
    /// The lease's shard must have counted this buffer, and hold this lease.
    #[inline(always)]
    pub(crate) unsafe fn new(lease: &Lease, len: usize, holding: Holding) -> Self {
        Self { lease: lease.into(), len, holding }
    }

    /// Its first address, or zero if it is empty.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        self.holding.ptr
    }

    /// The bytes asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether zero bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that it owns: its length rounded up to [`ALIGNMENT`](crate::ALIGNMENT).
    pub fn capacity(&self) -> usize {
        size_for(self.len) as usize
    }

    /// The stream on which it was allocated.
    pub fn stream(&self) -> &Stream {
        // SAFETY: the shard keeps the lease while it counts this buffer.
        &unsafe { self.lease.as_ref() }.stream
    }

    /// Declares that `other`'s stream uses the buffer too. After the drop, its memory is not reused
    /// ahead of the work that this stream has been given by then.
    ///
    /// This orders nothing before the drop. In particular the other stream must first wait for the
    /// buffer's own, where the memory's previous owner may still be at work.
    pub fn record_use(&mut self, other: &Instance) -> Result<()> {
        if other.stream().device() != self.stream().device() {
            return Err(Error::WrongDevice);
        }
        if self.is_empty() || other.stream().id() == self.stream().id() {
            return Ok(());
        }
        let Holding { block, general, .. } = &mut self.holding;
        let general = general.get_or_insert_with(|| {
            Box::new(General { blocks: vec![*block], ..General::default() })
        });
        if !general.other_users.iter().any(|user| Arc::ptr_eq(user.shard(), other.shard())) {
            general.other_users.push(other.clone());
        }
        Ok(())
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the shard keeps the lease until `count_free`, after which neither is used.
        let shard = &*unsafe { self.lease.as_ref() }.shard;
        let Holding { ptr, block, .. } = self.holding;
        let last_user = match self.holding.general.take() {
            None => shard.free(Block { id: block, start: ptr }, self.len),
            Some(general) => general.free(shard, self.len),
        };
        drop(last_user);
    }
}

impl General {
    #[inline(never)]
    #[allow(clippy::boxed_local, reason = "the box is freed here, not in every inlined drop")]
    fn free(mut self: Box<Self>, shard: &Shard, len: usize) -> Option<Arc<Lease>> {
        let (size, blocks) = (size_for(len), std::mem::take(&mut self.blocks));
        let until: Vec<_> =
            self.other_users.iter().map(|user| Moment::now(&user.shard().timeline)).collect();
        if let Some(view) = self.view.take() {
            view.record(until.iter().cloned().chain([Moment::now(&shard.timeline)]));
        }
        shard.state.with(|state| {
            if until.is_empty() {
                state.free_all(size, &blocks, shard.timeline.now());
            } else {
                shard.linger(state, Lingering { size, blocks, until });
            }
            shard.count_free(state, len)
        })
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {:?})", self.len, self.ptr(), self.stream().id())
    }
}
