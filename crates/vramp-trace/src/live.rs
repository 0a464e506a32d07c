//! The blocks and streams of a trace so far, renumbered without gaps.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::{Cause, Op};

/// The most streams that a trace may use.
pub const MAX_STREAMS: usize = 4096;

struct Block {
    slot: usize,
    bytes: u64,
    stream: u64,
    line: u64,
}

#[derive(Default)]
pub(crate) struct Live {
    blocks: HashMap<u64, Block>,
    spare_slots: Vec<usize>,
    streams: HashMap<u64, usize>,
}

impl Live {
    pub fn alloc(&mut self, id: u64, bytes: u64, stream: u64, line: u64) -> Result<Op, Cause> {
        let (index, new_slot) = (self.stream_index(stream)?, self.blocks.len());
        match self.blocks.entry(id) {
            Entry::Occupied(block) => Err(Cause::AlreadyLive { id, since: block.get().line }),
            Entry::Vacant(entry) => {
                let slot = self.spare_slots.pop().unwrap_or(new_slot);
                entry.insert(Block { slot, bytes, stream, line });
                Ok(Op::Alloc { slot, bytes, stream: index })
            }
        }
    }

    pub fn free(&mut self, id: u64, bytes: u64, stream: u64) -> Result<Op, Cause> {
        let block = self.blocks.remove(&id).ok_or(Cause::NotLive(id))?;
        for (column, found, expected) in
            [("bytes", bytes, block.bytes), ("stream", stream, block.stream)]
        {
            if found != expected {
                return Err(Cause::Mismatch { column, found, expected, since: block.line });
            }
        }
        self.spare_slots.push(block.slot);
        Ok(Op::Free { slot: block.slot, bytes, stream: self.stream_index(stream)? })
    }

    pub fn use_on(&mut self, id: u64, stream: u64) -> Result<Op, Cause> {
        let slot = self.blocks.get(&id).ok_or(Cause::NotLive(id))?.slot;
        Ok(Op::Use { slot, stream: self.stream_index(stream)? })
    }

    pub fn stream_index(&mut self, stream: u64) -> Result<usize, Cause> {
        let next = self.streams.len();
        let index = *self.streams.entry(stream).or_insert(next);
        if index < MAX_STREAMS { Ok(index) } else { Err(Cause::TooManyStreams) }
    }
}
