//! The blocks and streams of a file so far, checked and renumbered without gaps.

mod pools;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use crate::limits::{MAX_LIVE_BLOCKS, MAX_STREAMS};
use crate::{Cause, Limit, Note, Op, Place};
use pools::Pools;

struct Block {
    slot: usize,
    bytes: u64,
    stream: usize,
    pool: usize,
    since: Place,
    is_asleep: bool,
}

#[derive(Default)]
pub(crate) struct Live {
    pub pools: Pools,
    pub notes: Vec<Note>,
    blocks: HashMap<u64, Block>,
    spare_slots: Vec<usize>,
    stream_indices: HashMap<u64, usize>,
    stream_ids: Vec<u64>,
    bytes: u64,
    peak_bytes: u64,
    /// The part of `bytes` that sleeps.
    sleeping: u64,
    /// The pool that each block sleeps with, and the block's id. It is made at the first sleep, so
    /// that other files do not pay for it.
    by_general_pool: Option<BTreeSet<(usize, u64)>>,
    /// The slots of the blocks that the latest sleep or wake has changed.
    switched_slots: Vec<usize>,
}

impl Live {
    pub fn alloc(
        &mut self,
        id: u64,
        bytes: u64,
        stream: u64,
        pool: u64,
        since: Place,
    ) -> Result<Op, Cause> {
        let (stream, pool, count) =
            (self.stream(stream)?, self.pools.index(pool)?, self.blocks.len());
        let entry = match self.blocks.entry(id) {
            Entry::Occupied(it) => return Err(Cause::AlreadyLive { id, since: it.get().since }),
            Entry::Vacant(_) if count == MAX_LIVE_BLOCKS => return Err(Limit::LiveBlocks.into()),
            Entry::Vacant(entry) => entry,
        };
        self.bytes = self.bytes.checked_add(bytes).ok_or(Limit::LiveBytes)?;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
        let slot = self.spare_slots.pop().unwrap_or(count);
        entry.insert(Block { slot, bytes, stream, pool, since, is_asleep: false });
        *self.pools.blocks_in(pool) += 1;
        if let Some(index) = &mut self.by_general_pool {
            index.insert((self.pools.general_of(pool), id));
        }
        Ok(Op::Alloc { slot, bytes, stream, pool })
    }

    /// A free that repeats the stream of its allocation.
    pub fn free(&mut self, id: u64, bytes: u64, found: u64) -> Result<Op, Cause> {
        let Block { slot, stream, since, .. } = self.remove(id, bytes)?;
        match self.stream_ids[stream] {
            expected if expected == found => Ok(Op::Free { slot, bytes, stream, on: stream }),
            expected => Err(Cause::Mismatch { what: "stream", found, expected, since }),
        }
    }

    /// A free in the order of any stream.
    pub fn free_on(&mut self, id: u64, bytes: u64, on: u64) -> Result<Op, Cause> {
        let Block { slot, stream, .. } = self.remove(id, bytes)?;
        Ok(Op::Free { slot, bytes, stream, on: self.stream(on)? })
    }

    fn remove(&mut self, id: u64, found: u64) -> Result<Block, Cause> {
        let block = self.blocks.remove(&id).ok_or(Cause::NotLive(id))?;
        let Block { bytes: expected, since, .. } = block;
        if found != expected {
            return Err(Cause::Mismatch { what: "size", found, expected, since });
        }
        self.bytes -= found;
        if block.is_asleep {
            self.sleeping -= found;
        }
        self.spare_slots.push(block.slot);
        *self.pools.blocks_in(block.pool) -= 1;
        if let Some(index) = &mut self.by_general_pool {
            index.remove(&(self.pools.general_of(block.pool), id));
        }
        Ok(block)
    }

    pub fn use_on(&mut self, id: u64, stream: u64, is_last: bool) -> Result<Op, Cause> {
        let slot = self.blocks.get(&id).ok_or(Cause::NotLive(id))?.slot;
        Ok(Op::Use { slot, stream: self.stream(stream)?, is_last })
    }

    /// Returns the pool's index.
    pub fn set_asleep(&mut self, id: u64, is_asleep: bool) -> Result<usize, Cause> {
        let pool = self.pools.set_asleep(id, is_asleep)?;
        let index = self.by_general_pool.get_or_insert_with(|| {
            self.blocks.iter().map(|(&id, block)| (self.pools.general_of(block.pool), id)).collect()
        });
        self.switched_slots.clear();
        for (_, id) in index.range((pool, 0)..=(pool, u64::MAX)) {
            // A block that was allocated during the sleep has been awake all along.
            if let Some(block) = self.blocks.get_mut(id).filter(|it| it.is_asleep != is_asleep) {
                block.is_asleep = is_asleep;
                self.switched_slots.push(block.slot);
                match is_asleep {
                    true => self.sleeping += block.bytes,
                    false => self.sleeping -= block.bytes,
                }
            }
        }
        Ok(pool)
    }

    pub fn switched_slots(&self) -> &[usize] {
        &self.switched_slots
    }

    pub fn sleeping_bytes(&self) -> u64 {
        self.sleeping
    }

    pub fn sleeping_slots(&self) -> impl Iterator<Item = usize> {
        self.blocks.values().filter(|block| block.is_asleep).map(|block| block.slot)
    }

    pub fn refuse(&mut self, bytes: u64, stream: u64) -> Result<Op, Cause> {
        Ok(Op::Refused { bytes, stream: self.stream(stream)? })
    }

    /// The index of the stream that the file calls `id`.
    pub fn stream(&mut self, id: u64) -> Result<usize, Cause> {
        match self.stream_indices.entry(id) {
            Entry::Occupied(index) => Ok(*index.get()),
            Entry::Vacant(_) if self.stream_ids.len() == MAX_STREAMS => Err(Limit::Streams.into()),
            Entry::Vacant(entry) => {
                self.stream_ids.push(id);
                Ok(*entry.insert(self.stream_ids.len() - 1))
            }
        }
    }

    pub fn stream_ids(&self) -> &[u64] {
        &self.stream_ids
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }
}
