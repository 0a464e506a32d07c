//! The sleeps of a replay. No block is backed up, so those that wake are written anew.

use std::collections::btree_map::Entry;

use device_cache::Strategy;
use gpu_sleep::{Backup, Error, Region};
use vramp_trace::Reader;

use super::{Block, Fault, Player};

impl Player {
    /// Only pages can sleep, so the other strategies keep their memory.
    pub(super) fn sleep(&mut self, pool: usize, reader: &Reader<'_>) -> Result<(), Fault> {
        let cache = self.pools.general(pool);
        if cache.strategy() != Strategy::Paged {
            return Ok(());
        }
        for &slot in reader.switched_slots() {
            if let Some(Block { marked, stream, .. }) = &mut self.blocks[slot] {
                self.work.check(marked, *stream)?;
                marked.forget_word();
            }
        }
        let region = match self.regions.entry(pool) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Region::of_whole(cache, ()).map_err(fault)?),
        };
        region.set_backup(Backup::None);
        // SAFETY: the pool's blocks now count as unwritten, and the replay queues nothing on those.
        unsafe { region.sleep_unchecked() }.map_err(fault)
    }

    /// A wake that finds no room is a refusal, and so is each later request to that pool.
    pub(super) fn wake(&mut self, pool: usize, reader: &Reader<'_>) -> Result<(), Fault> {
        match self.regions.get_mut(&pool).map(Region::wake) {
            None => return Ok(()),
            Some(Err(error @ Error::OutOfMemory { .. })) => {
                self.outcome.note_refusal(reader, &error);
                return Ok(());
            }
            Some(woken) => woken.map_err(fault)?,
        }
        self.pools.note_peak();
        for &slot in reader.switched_slots() {
            let slot = &mut self.blocks[slot];
            let is_writable =
                |it: &mut Block| it.pool == pool && self.streams.capture_of(it.stream).is_none();
            if let Some(block) = slot.take_if(is_writable) {
                *slot = Some(Block { marked: self.work.write(block.marked.buffer)?, ..block });
            }
        }
        Ok(())
    }
}

fn fault(error: Error) -> Fault {
    match error {
        Error::Cache(error) => Fault::Cache(error),
        Error::Capturing => Fault::Impossible("a pool cannot sleep during a capture"),
        error => Fault::Sleep(error),
    }
}
