//! An owned block of device memory.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_sys::{DevicePtr, Stream};
use vramp_placement::{Block, BlockId};

use crate::instance::Lease;
use crate::pool::{Placement, ViewUses};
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
    ptr: DevicePtr,
    len: usize,
    holding: Holding,
}

enum Holding {
    /// One block, which only the buffer's own stream uses.
    Simple(BlockId),
    General(Box<General>),
}

#[derive(Default)]
struct General {
    blocks: Vec<BlockId>,
    /// The view that joins the blocks, if the buffer is stitched.
    view: Option<Arc<ViewUses>>,
    other_users: Vec<Instance>,
}

// SAFETY: the pointer acts as a shared reference to a `Lease`, which is `Send` and `Sync`.
unsafe impl Send for Buffer where Lease: Send + Sync {}
// SAFETY: as above.
unsafe impl Sync for Buffer where Lease: Send + Sync {}

impl Buffer {
    /// # Safety
    /// The lease's shard must have counted this buffer, and hold this lease.
    #[inline(always)]
    pub(crate) unsafe fn new(lease: &Lease, len: usize, placement: Placement) -> Self {
        let (ptr, holding) = match placement {
            Placement::Block(block) => (block.start, Holding::Simple(block.id)),
            Placement::Empty => (0, Holding::General(Box::default())),
            Placement::Stitched { ptr, blocks, view } => {
                let general = General { blocks, view: Some(view), other_users: Vec::new() };
                (ptr, Holding::General(Box::new(general)))
            }
        };
        Self { lease: lease.into(), ptr, len, holding }
    }

    /// Its first address, or zero if it is empty.
    #[inline]
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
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
        if let Holding::Simple(id) = self.holding {
            let general = General { blocks: vec![id], ..General::default() };
            self.holding = Holding::General(Box::new(general));
        }
        if let Holding::General(general) = &mut self.holding
            && !general.other_users.iter().any(|user| Arc::ptr_eq(user.shard(), other.shard()))
        {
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
        let len = self.len;
        let last_user = match &mut self.holding {
            &mut Holding::Simple(id) => {
                let block = Block { id, start: self.ptr };
                shard.state.with(|state| {
                    shard.free(state, block, size_for(len));
                    shard.count_free(state, len)
                })
            }
            Holding::General(general) => general.free(shard, len),
        };
        drop(last_user);
    }
}

impl General {
    #[inline(never)]
    fn free(&mut self, shard: &Shard, len: usize) -> Option<Arc<Lease>> {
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
        write!(f, "Buffer({} bytes at {:#x} on {:?})", self.len, self.ptr, self.stream().id())
    }
}
