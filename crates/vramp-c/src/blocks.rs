//! The process's live blocks, by their address.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use device_cache::Buffer;
use device_cache::graphs::internal::DeferredFree;
use gpu_sys::lock::{CurrentThread, thread_index};
use gpu_sys::sync::Timeline;
use gpu_sys::{DevicePtr, Origin, PointerTable, RawStream, StreamId};
use graph_pool::framework::{Framework, PoolName};

use crate::accounts::{Accounts, BlockSize};
use crate::events::{self, Action, Event};
use crate::internals::INTERNALS;
use crate::segment_table::SegmentTable;
use crate::sharing::Sharing;

/// One for all devices, so that a free need not ask each of them.
pub(crate) struct BlockTable {
    origin: Origin,
    pub live: PointerTable<LiveBlock>,
}

/// What a block needs of its device.
pub(crate) struct DeviceRecord {
    pub ordinal: c_int,
    pub accounts: Accounts,
    pub framework: Arc<Framework>,
    pub segments: SegmentTable,
    pub sharing: Sharing,
}

pub(crate) struct LiveBlock {
    pub buffer: Buffer,
    /// The bytes asked for, before rounding.
    pub len: usize,
    pub stream: RawStream,
    pub home: &'static DeviceRecord,
    /// Most blocks have none, which keeps the table small.
    extra: Option<Box<Extra>>,
}

#[derive(Default)]
struct Extra {
    pool: PoolName,
    /// For a block of a pool, the [id](graph_pool::framework::Caller::id) of the stream that reuses it.
    owner: Option<StreamId>,
    /// The other streams that have been recorded for it.
    users: Vec<Arc<Timeline>>,
}

/// A freed block that recorded streams may still use. It is recycled when this is dropped.
pub(crate) struct PendingBlock(pub LiveBlock);

impl LiveBlock {
    #[inline(always)]
    pub fn new(home: &'static DeviceRecord, buffer: Buffer, len: usize, stream: RawStream) -> Self {
        Self { buffer, len, stream, home, extra: None }
    }

    /// The same block, as one of the subpool that `pool` has for the stream `owner`.
    pub fn in_pool(self, pool: PoolName, owner: Option<StreamId>) -> Self {
        let extra =
            (pool != PoolName::CACHE).then(|| Box::new(Extra { pool, owner, users: Vec::new() }));
        Self { extra, ..self }
    }

    /// The id of the stream that will reuse it.
    pub fn owner(&self) -> Option<StreamId> {
        match &self.extra {
            Some(extra) if extra.pool != PoolName::CACHE => extra.owner,
            _ => Some(self.buffer.stream().id()),
        }
    }

    pub fn pool(&self) -> PoolName {
        self.extra.as_ref().map_or(PoolName::CACHE, |extra| extra.pool)
    }

    /// Its segment, unless it lies in mapped pages.
    pub fn segment(&self) -> Option<Range<DevicePtr>> {
        let pool = INTERNALS.pool_block(&self.buffer).map(|block| block.pool().get());
        self.home.segments.around(pool, self.buffer.ptr()).map(|(range, _)| range)
    }

    /// Says whether that user is a new one.
    pub fn add_user(&mut self, user: &Arc<Timeline>) -> bool {
        let users = &mut self.extra.get_or_insert_default().users;
        let is_new = !users.iter().any(|known| Arc::ptr_eq(known, user));
        users.extend(is_new.then(|| user.clone()));
        is_new
    }

    #[inline(always)]
    fn size(&self) -> BlockSize {
        BlockSize::of(self.len, self.buffer.capacity())
    }

    fn tell(&self, action: Action) {
        events::tell(|| Event {
            action,
            device: self.home.ordinal,
            ptr: self.buffer.ptr() as _,
            size: self.len,
            stream: self.stream.as_ptr().cast(),
            pool: self.pool().into(),
            is_page: false,
        });
    }

    fn free(mut self) {
        let users = self.extra.as_mut().map(|it| std::mem::take(&mut it.users)).unwrap_or_default();
        let (DeviceRecord { accounts, framework, .. }, bytes) =
            (self.home, self.buffer.capacity() as u64);
        if users.is_empty() {
            accounts.remove(thread_index(), self.size());
            return [Action::Freed, Action::Recycled].into_iter().for_each(|it| self.tell(it));
        }
        accounts.begin_pending(self.size());
        self.tell(Action::Freed);
        framework.defer_free(Box::new(PendingBlock(self)), bytes, &users);
    }
}

impl BlockTable {
    pub fn new(origin: Origin) -> Self {
        Self { origin, live: PointerTable::default() }
    }

    pub fn add(&self, block: LiveBlock) -> DevicePtr {
        block.tell(Action::Allocated);
        CurrentThread::with_index(|thread| self.insert(thread, block))
    }

    /// Says whether `ptr` was a live block. In a forked child it always does.
    #[inline(always)]
    pub fn free(&self, thread: CurrentThread<'_>, ptr: DevicePtr) -> bool {
        if self.origin.is_forked() {
            return true;
        }
        // Only the parts that are needed are moved, so that they stay in registers.
        let take_plain = |slot: &mut Option<LiveBlock>| {
            let block = slot.as_ref().filter(|it| it.extra.is_none() && !events::are_observed())?;
            let (accounts, size) = (&block.home.accounts, block.size());
            let LiveBlock { buffer, extra, .. } = slot.take()?;
            std::mem::forget(extra);
            Some((ManuallyDrop::new(buffer), accounts, size))
        };

        let Some((buffer, accounts, size)) = self.live.with_own(thread, ptr, take_plain).flatten()
        else {
            return self.free_any(ptr);
        };
        accounts.remove(thread.index(), size);
        ManuallyDrop::into_inner(buffer).drop_as(thread);
        true
    }

    /// Adds a block that no observer needs to hear of.
    #[inline(always)]
    pub fn insert(&self, thread: CurrentThread<'_>, block: LiveBlock) -> DevicePtr {
        let (ptr, accounts, size) = (block.buffer.ptr(), &block.home.accounts, block.size());
        self.live.insert_as(thread, ptr, block);
        accounts.add(thread.index(), size);
        ptr
    }

    /// The rest of `free`, which needs no check for a fork.
    #[cold]
    pub fn free_any(&self, ptr: DevicePtr) -> bool {
        self.live.remove(ptr).map(LiveBlock::free).is_some()
    }
}

impl PendingBlock {
    pub fn of(deferred: &dyn DeferredFree) -> Option<&LiveBlock> {
        (deferred as &dyn std::any::Any).downcast_ref().map(|Self(block)| block)
    }
}

impl DeferredFree for PendingBlock {
    fn ptr(&self) -> DevicePtr {
        self.0.buffer.ptr()
    }

    fn graph_pool(&self) -> Option<graph_pool::PoolId> {
        INTERNALS.pool_block(&self.0.buffer).map(|block| block.pool())
    }
}

impl Drop for PendingBlock {
    fn drop(&mut self) {
        self.0.home.accounts.end_pending(self.0.size());
        self.0.tell(Action::Recycled);
    }
}
