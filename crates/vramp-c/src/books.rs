//! One device's live blocks by their address, and the figures that change with them.

use std::ffi::c_int;

use device_cache::Buffer;
use gpu_sys::{DevicePtr, RawStream, StreamId};
use rustc_hash::FxHashMap;

use crate::slots::Slots;
use crate::streams::Registration;
use crate::users::User;
use crate::{Action, Event, PoolId, Stats};

const MAX_SMALL: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Books {
    blocks: Slots<Block>,
    pub registered: FxHashMap<RawStream, Registration>,
    /// The holders of streams that could be neither unregistered nor registered again.
    pub leaving: FxHashMap<RawStream, std::sync::Arc<()>>,
    /// The pool and the stream that each private pool serves.
    pub parts: FxHashMap<device_cache::graphs::PoolId, (PoolId, RawStream)>,
    pub stats: Stats,
}

pub(crate) struct Block {
    pub buffer: Buffer,
    /// The bytes asked for, before rounding.
    pub len: usize,
    pub stream: RawStream,
    /// Most blocks have none, which keeps the table small.
    extra: Option<Box<Extra>>,
}

#[derive(Default)]
struct Extra {
    pool: PoolId,
    /// For a block of a pool, the [id](crate::streams::Lane::id) of the stream that it returns to.
    owner: Option<StreamId>,
    users: Vec<User>,
}

impl Block {
    #[inline(always)]
    pub fn new(buffer: Buffer, len: usize, stream: RawStream) -> Self {
        Self { buffer, len, stream, extra: None }
    }

    /// The same block, as one of the part that `pool` has for the stream `owner`.
    pub fn in_pool(self, pool: PoolId, owner: Option<StreamId>) -> Self {
        let extra =
            (pool != PoolId::CACHE).then(|| Box::new(Extra { pool, owner, users: Vec::new() }));
        Self { extra, ..self }
    }

    /// The id of the stream that will reuse it.
    pub fn owner(&self) -> Option<StreamId> {
        match &self.extra {
            Some(extra) if extra.pool != PoolId::CACHE => extra.owner,
            _ => Some(self.buffer.stream().id()),
        }
    }

    pub fn pool(&self) -> PoolId {
        self.extra.as_ref().map_or(PoolId::CACHE, |extra| extra.pool)
    }

    /// The other streams that have been recorded for it.
    pub fn users(&self) -> &[User] {
        self.extra.as_ref().map_or(&[], |extra| &extra.users)
    }

    pub fn add_user(&mut self, user: User) {
        self.extra.get_or_insert_default().users.push(user);
    }

    pub fn has_unregistered_user(&self) -> bool {
        self.users().iter().any(|user| matches!(user, User::Unregistered(_)))
    }

    #[inline(always)]
    pub fn has_users(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| !extra.users.is_empty())
    }

    pub fn event(&self, action: Action, device: c_int) -> Event {
        let (ptr, size) = (self.buffer.ptr() as _, self.len);
        Event { action, device, ptr, size, stream: self.stream.as_ptr().cast(), pool: self.pool() }
    }

    #[inline(always)]
    fn sizes(&self) -> (bool, u64, u64) {
        let len = self.len;
        (len <= MAX_SMALL, len as u64, self.buffer.capacity() as u64)
    }
}

impl Books {
    #[inline(always)]
    pub fn add(&mut self, block: Block) {
        let (is_small, len, size) = block.sizes();
        self.stats.change(is_small, |usage| {
            usage.blocks.add(1);
            usage.requested_bytes.add(len);
            usage.allocated_bytes.add(size);
            usage.active_blocks.add(1);
            usage.active_bytes.add(size);
        });
        // Live blocks differ in address, so none is dropped here.
        self.blocks.insert(block.buffer.ptr(), block);
    }

    /// A block with users stays active until it is [recycled](Self::recycle).
    #[inline(always)]
    pub fn remove(&mut self, ptr: DevicePtr) -> Option<Block> {
        let block = self.blocks.remove(ptr)?;
        let (is_small, len, size) = block.sizes();
        self.stats.change(is_small, |usage| {
            usage.blocks.remove(1);
            usage.requested_bytes.remove(len);
            usage.allocated_bytes.remove(size);
        });
        if !block.has_users() {
            self.recycle(&block);
        }
        Some(block)
    }

    #[inline(always)]
    pub fn recycle(&mut self, block: &Block) {
        let (is_small, _, size) = block.sizes();
        self.stats.change(is_small, |usage| {
            usage.active_blocks.remove(1);
            usage.active_bytes.remove(size);
        });
    }

    pub fn at(&mut self, ptr: DevicePtr) -> Option<&mut Block> {
        self.blocks.get_mut(ptr)
    }

    /// The block that `ptr` points into. Unless it is the base, this looks at every block.
    pub fn around(&self, ptr: DevicePtr) -> Option<&Block> {
        let holds = |it: &&Block| ptr.wrapping_sub(it.buffer.ptr()) < it.len as u64;
        self.blocks.get(ptr).or_else(|| self.blocks().find(holds))
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values()
    }
}
