//! Saving which blocks of a graph pool are live, and making them live again.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use device_cache::graphs::internal::LaunchWatch;
use device_cache::{Buffer, CaptureError, Instance, RawBlock, Result};
use gpu_sys::DevicePtr;
use gpu_sys::sync::SyncPoint;

use crate::internals::INTERNALS;
use crate::memory::{ArenaBlock, Block, PoolRef, State};
use crate::pool::GraphPool;

/// The blocks that were live in a pool at one moment, without their contents.
///
/// It is a user of the pool, and keeps those addresses mapped.
pub struct Layout {
    user: PoolRef,
    /// In address order.
    blocks: Vec<Block>,
}

/// What [restoring](GraphPool::restore_raw_layout) a layout changed, in address order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Raw blocks that were live, and are not in the layout.
    pub freed: Vec<DevicePtr>,
    /// Blocks of the layout that had no owner, and now are raw blocks.
    pub allocated: Vec<DevicePtr>,
}

/// A block to make live, whose stream already follows all work on its bytes.
struct Revival<'a> {
    block: &'a Block,
    instance: Instance,
    watch: Arc<dyn LaunchWatch>,
}

impl Layout {
    /// Its blocks, in address order.
    pub fn blocks(&self) -> impl Iterator<Item = RawBlock> {
        self.blocks.iter().map(|block| RawBlock::new(block.place.ptr, block.len))
    }

    fn has(&self, ptr: DevicePtr, len: usize) -> bool {
        let found = self.blocks.binary_search_by_key(&ptr, |block| block.place.ptr);
        found.is_ok_and(|index| self.blocks[index].len == len)
    }

    /// The blocks that are not live, unless a live one which is not `leaving` is in their way.
    fn missing(&self, state: &State, leaving: &[DevicePtr]) -> Result<Vec<&Block>> {
        if state.has_route {
            return Err(CaptureError::PoolBusy.into());
        }
        for (&ptr, block) in &state.live {
            let stays = !self.has(ptr, block.len) && leaving.binary_search(&ptr).is_err();
            if stays && state.users[&self.user.id].overlaps(&block.place) {
                return Err(CaptureError::InTheWay(ptr).into());
            }
        }
        let is_live =
            |saved: &Block| state.live.get(&saved.place.ptr).is_some_and(|it| it.len == saved.len);
        Ok(self.blocks.iter().filter(|saved| !is_live(saved)).collect())
    }
}

impl GraphPool {
    /// Saves which blocks are live, but not their contents. It is refused during a capture.
    ///
    /// To capture another successor of a graph whose outputs have been dropped since, restore the
    /// layout from right after that graph: the new one then leaves those outputs alone.
    pub fn save_layout(&self) -> Result<Layout> {
        self.0.cache.check_not_forked()?;
        let mut state = self.arena().state();
        if state.has_route {
            return Err(CaptureError::PoolBusy.into());
        }
        let blocks = state.live.values().cloned().collect();
        Ok(Layout { user: self.arena().add_user(&mut state, None), blocks })
    }

    /// Makes a buffer, on its old stream, of each block of the layout that has no owner.
    ///
    /// Other live buffers stay. If one of them is in the way, nothing changes.
    pub fn restore_layout(&self, layout: &Layout) -> Result<Vec<Buffer>> {
        self.revive(layout, self.prepare(layout, &[], Some(&[]))?)
    }

    /// As [`restore_layout`](Self::restore_layout) for a program that uses
    /// [raw blocks](device_cache::DeviceCache::raw_alloc). It first frees those of the pool that are
    /// not in the layout, and returns both lists of pointers.
    pub fn restore_raw_layout(&self, layout: &Layout) -> Result<Restored> {
        self.0.cache.check_not_forked()?;
        let (raw_blocks, state) = (INTERNALS.raw_blocks(&self.0.cache), self.arena().state());
        let live = state.live.iter().filter(|(ptr, block)| !layout.has(**ptr, block.len));
        let live: Vec<_> = live.map(|(&ptr, _)| ptr).collect();
        drop(state);
        let is_ours = |ptr: &_| raw_blocks.at(*ptr, |buffer| self.owns(buffer)) == Some(true);
        let surplus: Vec<_> =
            live.into_iter().filter(is_ours).filter_map(|it| raw_blocks.remove(it)).collect();
        let insert = |buffer: Buffer| raw_blocks.insert(buffer.ptr(), buffer);

        // A buffer that a graph keeps stays where it is.
        let leaving = || surplus.iter().filter(|buffer| !buffer.is_kept_by_graph());
        let work: Vec<_> = leaving().flat_map(|it| INTERNALS.all_uses(it)).collect();
        let revivals =
            match self.prepare(layout, &Vec::from_iter(leaving().map(Buffer::ptr)), Some(&work)) {
                Ok(revivals) => revivals,
                Err(error) => {
                    surplus.into_iter().for_each(insert);
                    return Err(error);
                }
            };
        let freed = surplus.into_iter().map(|buffer| buffer.ptr()).collect();
        let revived = self.revive(layout, revivals)?;
        let allocated = revived.iter().map(Buffer::ptr).collect();
        revived.into_iter().for_each(insert);
        Ok(Restored { freed, allocated })
    }

    /// As `restore_layout`, and makes no stream wait.
    ///
    /// # Safety
    /// The caller orders all work on the buffers after that on the pool's freed blocks.
    pub(crate) unsafe fn restore_layout_unordered(&self, layout: &Layout) -> Result<Vec<Buffer>> {
        self.revive(layout, self.prepare(layout, &[], None)?)
    }

    fn owns(&self, buffer: &Buffer) -> bool {
        let block = INTERNALS
            .pool_block(buffer)
            .and_then(|it| (it as &dyn Any).downcast_ref::<ArenaBlock>());
        block.is_some_and(|block| Arc::ptr_eq(&block.arena, self.arena()))
    }

    /// Does all that can fail. The blocks at `leaving` are about to be freed, after `work`.
    /// With `None`, the caller orders all work.
    fn prepare<'a>(
        &self,
        layout: &'a Layout,
        leaving: &[DevicePtr],
        work: Option<&[SyncPoint]>,
    ) -> Result<Vec<Revival<'a>>> {
        self.0.cache.check_not_forked()?;
        let arena = self.arena();
        if !Arc::ptr_eq(&layout.user.arena, arena) {
            return Err(CaptureError::WrongPool.into());
        }
        arena.check_awake(&arena.state())?;
        let missing = layout.missing(&arena.state(), leaving)?;
        arena.sequencer.await_once(work.unwrap_or_default());
        let mut revivals: Vec<Revival<'a>> = Vec::new();
        for block in missing {
            let watch = arena.sequencer.new_watch();
            watch.watch(&block.stream);
            let known = revivals.iter().rfind(|it| it.block.stream.id() == block.stream.id());
            let instance = match known {
                Some(known) => known.instance.clone(),
                None => {
                    if work.is_some() {
                        arena.sequencer.catch_up_exclusively(&block.stream)?;
                    }
                    self.0.cache.instance(&block.stream)?
                }
            };
            revivals.push(Revival { block, instance, watch });
        }
        Ok(revivals)
    }

    fn revive(&self, layout: &Layout, revivals: Vec<Revival<'_>>) -> Result<Vec<Buffer>> {
        let (arena, mut state) = (self.arena(), self.arena().state());
        arena.check_awake(&state)?;
        // Another thread may have come between.
        if state.has_route || !revivals.iter().all(|it| state.space.is_free(&it.block.place)) {
            return Err(CaptureError::PoolBusy.into());
        }
        for Revival { block, .. } in &revivals {
            let mut block = Block::clone(block);
            let newer = state.graphs_over(&block.place).filter(|&graph| graph > layout.user.id);
            block.overlaps.extend(newer);
            state.space.take(&block.place);
            arena.insert(&mut state, block);
        }
        let saved = state.live.iter().filter(|(ptr, block)| layout.has(**ptr, block.len));
        let keep_alives: Vec<_> =
            saved.filter_map(|(_, block)| block.keep_alive.upgrade()).collect();
        drop(state);
        let revive = |Revival { block, instance, watch }| {
            let extent = (block.place.ptr, block.len);
            // SAFETY: it has just been made live, and `prepare` or its caller has ordered the stream.
            instance.adopt_block(
                unsafe { arena.buffer_at(extent, instance.stream(), None, watch) },
                None,
            )
        };
        // A block that only a graph keeps is live, but has no owner.
        let kept = keep_alives.into_iter().filter_map(Buffer::take_back);
        let mut buffers: Vec<_> = kept.chain(revivals.into_iter().map(revive)).collect();
        buffers.sort_by_key(Buffer::ptr);
        Ok(buffers)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.blocks()).finish()
    }
}
