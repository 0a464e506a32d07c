//! The memory of streams that have no instance any more.

use gpu_sys::Result;
use gpu_sys::sync::Deadline;
use vramp_placement::{Class, Heap, Pick};

use super::exchange::give;
use super::{HostPages, Pool, State};
use crate::shard::Shard;

impl Pool {
    /// The idle bytes of streams that have no instance, and so cannot ask for them again.
    pub fn abandoned_bytes(&self) -> u64 {
        let idle = |shard: &Shard| {
            shard
                .state
                .with(|state| state.heaps.all().on_device().iter().map(Heap::free_len).sum::<u64>())
        };
        self.state()
            .shards
            .iter()
            .filter(|it| !self.is_asleep() && is_abandoned(it))
            .map(|it| idle(it))
            .sum()
    }

    /// Returns those to the driver, and leaves the other streams' memory as it is.
    pub fn trim_abandoned(&self, deadline: Deadline) -> Result<()> {
        if !self.wait_for_work(deadline)? {
            return Ok(());
        }
        let mut state = self.state();
        for shard in state.shards.to_vec().iter().filter(|it| is_abandoned(it)) {
            state.disown(shard, Pick::All, |_, _| ())?;
        }
        state.release_unowned(HostPages::Keep, &|_, _| true)
    }

    /// Gives `successor` all idle memory of `shard`. Its stream must follow the work on that memory.
    pub(crate) fn transfer_idle_memory(&self, shard: &Shard, successor: &Shard) {
        // Nobody then sees the ranges in no heap.
        let _state = self.state();
        for class in Class::ALL {
            let mut extents =
                shard.with_flushed(|state| Pick::All.take(&mut state.heaps[class], u64::MAX));
            extents.iter_mut().for_each(|extent| extent.stamp = successor.timeline.now());
            give(successor, class, extents);
        }
    }
}

impl State {
    /// As `retire_closed_shards`, but where addresses are kept it only forgets the empty ones.
    pub(super) fn tidy_closed_shards(&mut self) -> Result<()> {
        if !self.keeps_addresses {
            return self.retire_closed_shards();
        }
        for index in (0..self.shards.len()).rev() {
            if self.shards[index].timeline.is_closed() && self.shards[index].is_empty() {
                self.forget_shard(index);
            }
        }
        Ok(())
    }

    /// Empties the shards that have no user left, and forgets them once their work has finished.
    pub(super) fn retire_closed_shards(&mut self) -> Result<()> {
        for index in (0..self.shards.len()).rev() {
            if !self.shards[index].timeline.is_closed() {
                continue;
            }
            let shard = self.shards[index].clone();
            self.disown(&shard, Pick::All, |_, _| ())?;
            // Its work may have been on memory that now waits in another shard.
            if shard.is_empty() && shard.timeline.poll(shard.timeline.now())? {
                self.forget_shard(index);
            }
        }
        Ok(())
    }

    fn forget_shard(&mut self, index: usize) {
        let shard = self.shards.remove(index);
        self.sweeps.forget(&shard);
        self.note_peaks_of(&shard);
        self.placed_by_retired += shard.placed();
    }
}

fn is_abandoned(shard: &Shard) -> bool {
    shard.state.with(|state| state.instances == 0)
}
