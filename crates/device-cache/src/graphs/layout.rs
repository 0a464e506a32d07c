//! Saving which blocks of a private pool are live, and making them live again.

use std::fmt;
use std::sync::Arc;

use gpu_sys::DevicePtr;

use super::arena::{Block, State, User};
use super::order::Follower;
use super::{PrivatePool, Tie};
use crate::timeline::Moment;
use crate::{Buffer, CaptureError, Instance, RawBlock, Result};

/// The blocks that were live in a pool at one moment, without their contents.
///
/// It is a user of the pool, and keeps those addresses mapped.
pub struct Layout {
    user: User,
    /// In address order.
    blocks: Vec<Block>,
}

/// What [restoring](PrivatePool::restore_raw_layout) a layout changed, in address order.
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
    follower: Arc<Follower>,
}

impl Layout {
    /// Its blocks, in address order.
    pub fn blocks(&self) -> impl Iterator<Item = RawBlock> {
        self.blocks.iter().map(|block| RawBlock { base: block.place.ptr, len: block.len })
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
            let mut pieces = block.place.pieces.iter();
            if !self.has(ptr, block.len)
                && leaving.binary_search(&ptr).is_err()
                && pieces.any(|piece| state.claims[&self.user.claim].homes.overlaps(piece))
            {
                return Err(CaptureError::InTheWay(ptr).into());
            }
        }
        let is_live =
            |saved: &Block| state.live.get(&saved.place.ptr).is_some_and(|it| it.len == saved.len);
        Ok(self.blocks.iter().filter(|saved| !is_live(saved)).collect())
    }
}

impl PrivatePool {
    /// Saves which blocks are live. It is refused while the pool has a capture open.
    pub fn save_layout(&self) -> Result<Layout> {
        self.cache().check_not_forked()?;
        let mut state = self.arena().state();
        if state.has_route {
            return Err(CaptureError::PoolBusy.into());
        }
        let blocks = state.live.values().cloned().collect();
        Ok(Layout { user: state.add_user(self.arena(), false), blocks })
    }

    /// Makes a buffer, on its old stream, of each block of the layout that has no owner.
    ///
    /// Other live buffers stay. If one of them is in the way, nothing changes.
    pub fn restore_layout(&self, layout: &Layout) -> Result<Vec<Buffer>> {
        self.revive(layout, self.prepare(layout, &[], Some(&[]))?)
    }

    /// As [`restore_layout`](Self::restore_layout), and makes no stream wait.
    ///
    /// # Safety
    /// As for [`alloc_unordered`](Self::alloc_unordered).
    #[doc(hidden)]
    pub unsafe fn restore_layout_unordered(&self, layout: &Layout) -> Result<Vec<Buffer>> {
        self.revive(layout, self.prepare(layout, &[], None)?)
    }

    /// As [`restore_layout`](Self::restore_layout) for a program that uses
    /// [raw blocks](crate::DeviceCache::raw_alloc). It first frees those that are not in the layout.
    pub fn restore_raw_layout(&self, layout: &Layout) -> Result<Restored> {
        self.cache().check_not_forked()?;
        let is_surplus = |buffer: &Buffer| {
            buffer.private().is_some_and(|block| Arc::ptr_eq(&block.arena, self.arena()))
                && !layout.has(buffer.ptr(), buffer.len())
        };
        let raw_blocks = self.cache().raw_blocks();
        let surplus: Vec<_> =
            raw_blocks.with(|blocks| blocks.extract_if(.., |_, it| is_surplus(it)).collect());
        // A buffer that a graph keeps stays where it is.
        let leaving = || surplus.iter().filter(|(_, buffer)| !buffer.is_kept_by_graph());
        let work: Vec<_> = leaving().flat_map(|(_, buffer)| buffer.all_uses()).collect();
        let leaving: Vec<_> = leaving().map(|(ptr, _)| *ptr).collect();
        let revivals = match self.prepare(layout, &leaving, Some(&work)) {
            Ok(revivals) => revivals,
            Err(error) => {
                raw_blocks.with(|blocks| blocks.extend(surplus));
                return Err(error);
            }
        };
        let freed = surplus.into_iter().map(|(ptr, _)| ptr).collect();
        let revived = self.revive(layout, revivals)?;
        let allocated = revived.iter().map(Buffer::ptr).collect();
        raw_blocks.with(|blocks| blocks.extend(revived.into_iter().map(|it| (it.ptr(), it))));
        Ok(Restored { freed, allocated })
    }

    /// Does all that can fail. The blocks at `leaving` are about to be freed, after `work`.
    /// With `None`, the caller orders all work.
    fn prepare<'a>(
        &self,
        layout: &'a Layout,
        leaving: &[DevicePtr],
        work: Option<&[Moment]>,
    ) -> Result<Vec<Revival<'a>>> {
        self.cache().check_not_forked()?;
        let arena = self.arena();
        if !Arc::ptr_eq(&layout.user.arena, arena) {
            return Err(CaptureError::WrongPool.into());
        }
        let missing = layout.missing(&arena.state(), leaving)?;
        arena.order.await_once(work.unwrap_or_default());
        let mut revivals: Vec<Revival<'a>> = Vec::new();
        for block in missing {
            let follower = Follower::new(&arena.order);
            follower.watch(&block.stream);
            let known = revivals.iter().rfind(|it| it.block.stream.id() == block.stream.id());
            let instance = match known {
                Some(known) => known.instance.clone(),
                None => {
                    if work.is_some() {
                        arena.order.catch_up_in_turn(&block.stream)?;
                    }
                    self.cache().instance(&block.stream)?
                }
            };
            revivals.push(Revival { block, instance, follower });
        }
        Ok(revivals)
    }

    fn revive(&self, layout: &Layout, revivals: Vec<Revival<'_>>) -> Result<Vec<Buffer>> {
        let mut state = self.arena().state();
        // Another thread may have come between.
        if state.has_route || !revivals.iter().all(|it| state.space.is_free(&it.block.place)) {
            return Err(CaptureError::PoolBusy.into());
        }
        for Revival { block, .. } in &revivals {
            let mut block = Block::clone(block);
            let newer = state.graphs_over(&block.place).filter(|&graph| graph > layout.user.claim);
            block.overlaps.extend(newer);
            state.insert(block);
        }
        let saved = state.live.iter().filter(|(ptr, block)| layout.has(**ptr, block.len));
        let ties: Vec<_> = saved.filter_map(|(_, block)| block.tie.upgrade()).collect();
        drop(state);
        let revive = |Revival { block, instance, follower }| {
            self.arena().buffer_at(instance.lease(), (block.len, &block.place), None, follower)
        };
        // A block that only a graph keeps is live, but has no owner.
        let kept = ties.into_iter().filter_map(Tie::take_back);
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
