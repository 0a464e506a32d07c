//! A request for which its shard has no room at hand.

use gpu_sys::sync::Scope;
use vramp_pages::Attempt;
use vramp_placement::ReclaimLevel;
use vramp_placement::policy::{Backing, Need};

use super::exchange::free_finished_pending;
use super::{Pool, State};
use crate::config::Reuse;
use crate::error::Result;
use crate::events::Event;
use crate::placement::Placement;
use crate::request::{BlockRequest, MayBlock};
use crate::shard::SharedShard;

#[derive(Clone, Copy)]
pub(super) struct Miss<'a> {
    pub shard: &'a SharedShard,
    pub asked: &'a BlockRequest<'a>,
    /// What this attempt looks for. For a small block that may be a longer slab.
    pub need: Need,
}

impl Miss<'_> {
    pub fn at(&self, level: ReclaimLevel) -> Self {
        Self { need: Need { level, ..self.need }, ..*self }
    }

    /// Whether the usual attempt has failed.
    pub fn is_short(&self) -> bool {
        self.need.level > ReclaimLevel::Usual
    }

    /// Whether everything else has been tried.
    pub fn is_last_resort(&self) -> bool {
        self.need.level == ReclaimLevel::LastResort
    }

    /// Whether its stream may be made to wait for others. During a collective their present end
    /// may be a kernel that waits for this stream. With hidden waits it may be so at any time.
    pub fn can_wait_on_gpu(&self, reuse: Reuse) -> gpu_sys::Result<bool> {
        let stream = self.asked.stream;
        Ok(self.asked.may_block == MayBlock::Yes
            && (reuse == Reuse::Wait || self.shard.timeline.scope() == Scope::Stream)
            && stream.is_in_reach()
            && !stream.device().frees_are_held_off()
            && !stream.is_capturing()?)
    }
}

impl Pool {
    /// Places and counts a buffer for which `shard` has no room at hand.
    pub(crate) fn alloc(&self, shard: &SharedShard, asked: &BlockRequest<'_>) -> Result<Placement> {
        self.check_awake()?;
        let need = Need { request: asked.shape, level: ReclaimLevel::Usual, limit: u64::MAX };
        let miss = Miss { shard, asked, need };
        // The queue may hold a dropped cache's pages, a graph's buffers, or a half-made mapping that
        // is in our way. All three calls run other code, and so not under the lock.
        self.device.poll_deferred();
        self.events.emit(Event::Missed);
        self.group.poll_deferred_frees();
        self.review_host_pages(&miss)?;
        self.find_room(&miss).inspect(|_| self.observe_peak(asked))
    }

    fn find_room(&self, miss: &Miss<'_>) -> Result<Placement> {
        if let Some(placement) = self.place_cold(miss)? {
            return Ok(placement);
        }
        if let Some(placement) = self.attempt_throttled(miss)? {
            return Ok(placement);
        }
        if let Some(placement) = self.attempt(&mut self.state(), miss)? {
            return Ok(placement);
        }
        tracing::debug!(len = miss.asked.len, "memory is short");
        let miss = miss.at(ReclaimLevel::Thorough);
        self.handle_oom(
            miss.asked,
            None,
            |deadline| self.reclaim(&miss, deadline),
            |spill, deadline| self.spill(spill, &miss, deadline),
            || self.usage_for(&miss),
        )
    }

    pub(super) fn attempt(&self, state: &mut State, miss: &Miss<'_>) -> Attempt<Placement> {
        // A sleep may have begun since the request did. The shortage that follows reports that.
        if state.is_beyond_limit(miss) || self.is_asleep() {
            return Ok(None);
        }
        state.sweeps.note_miss_of(miss.shard);
        if state.sweeps.begin(state.shards.len()) {
            state.tidy_closed_shards()?;
        }
        let placement = state.search(miss, |state| {
            free_finished_pending(state.shards_in_view())?;
            state.adopt_moved_pages();
            self.placer.place(state, miss)
        })?;
        if let Some(placement) = &placement {
            miss.shard.state.with(|state| miss.shard.admit(state, placement, miss.asked));
            if state.sweeps.is_sweeping() || state.has_outgrown_sample() {
                state.sample_usage();
            }
        }
        Ok(placement)
    }
}

impl State {
    /// Whether all idle memory and the room to grow add up to the request.
    pub(super) fn could_hold(&self, miss: &Miss<'_>) -> gpu_sys::Result<bool> {
        Ok(self.idle_bytes() + self.table.room()? >= miss.need.request.size)
    }

    /// Whether live buffers alone leave the request no room.
    pub(super) fn is_beyond_limit(&self, miss: &Miss<'_>) -> bool {
        let len = miss.asked.len as u64;
        // This spares the sum over all shards. Without pages, the driver's pool may hold the buffers.
        let has_room = self.pages().count() > 0 && len <= self.table.room_within_limits();
        !has_room && self.allocated_on_device() + len > self.table.capacity()
    }
}
