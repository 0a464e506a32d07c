//! The pool as the placement policy sees it: one stream's heaps, and what it can gather from others.

use gpu_sys::Result;
use vramp_pages::{Attempt, PageTable};
use vramp_placement::policy::{Need, StreamMemory};
use vramp_placement::{Block, Class, GRANULE, Heaps, Pick};

use super::State;
use super::exchange::{free_finished_pending, give, newest, pass, take_safe};
use super::miss::Miss;
use super::sweep::SHARDS_PER_MISS;
use crate::config::Reuse;
use crate::shard::{Shard, ShardState, Visitor};

/// The pool's lock is held.
pub(super) struct Gatherer<'a> {
    pub state: &'a mut State,
    pub miss: &'a Miss<'a>,
}

impl Gatherer<'_> {
    /// Places it in the stream's own memory, or in what the shards in view have finished with.
    fn place_large_in_view(&mut self, need: Need) -> Attempt<Block> {
        let Self { state, miss } = self;
        let shard = miss.shard;
        let place = || place_large(shard, need);
        let phase_had_ended = shard.state.with(|it| std::mem::take(&mut it.phase_has_ended));
        if state.donors(miss).next().is_none() {
            return Ok(place());
        }
        if !phase_had_ended && let Some(block) = place() {
            return Ok(Some(block));
        }
        let (stream, now) = (shard.key.stream, state.placed_by_last_sweep());
        // A stream whose own memory is still busy is running beside the others, whatever the host
        // does. What it took would merge with that memory, and be busy for nothing.
        if state.phases.is_phase_of(stream, now) && clear_finished_stamps(shard)? {
            state.phases.note_taking(stream, now);
            for donor in state.donors(miss) {
                donor.state.with(|state| state.phase_has_ended = true);
                pass(donor, Class::Large, Pick::All, shard)?;
            }
            return Ok(place());
        }
        if phase_had_ended && let Some(block) = place() {
            return Ok(Some(block));
        }
        let (mut took_any, mut block) = (false, None);
        'search: for pick in [Pick::BestFit(need.request.span(), u64::MAX), Pick::All] {
            for donor in state.donors(miss) {
                if pass(donor, Class::Large, pick, shard)? {
                    (took_any, block) = (true, place());
                    if block.is_some() {
                        break 'search;
                    }
                }
            }
        }
        if took_any {
            state.phases.note_taking(stream, now);
        }
        Ok(block)
    }

    /// Searches the dirty shards, a batch at a time. A batch that has no room gives up all its finished
    /// large memory and so becomes clean. Only shards whose memory is still busy are searched again and again.
    fn place_large_in_dirty(&mut self, need: Need) -> Attempt<Block> {
        let (mut searched, mut outcome) = (Vec::new(), Ok(None));
        while matches!(outcome, Ok(None)) {
            let batch = Vec::from_iter(
                self.state.shards.dirty_for(Visitor::Miss).drain().take(SHARDS_PER_MISS),
            );
            if batch.is_empty() {
                break;
            }
            searched.extend_from_slice(&batch);
            let freed = free_finished_pending(&batch);
            self.state.sweeps.look_only_at(batch);
            outcome = freed.and_then(|()| self.place_large_in_view(need));
        }
        // What is left stays in view, since the request may go on to take small blocks' pages, or to wait.
        searched.reverse();
        searched.retain(|shard| shard.end_visit(Visitor::Miss, may_serve_large));
        self.state.sweeps.look_at_recent_and(searched);
        outcome
    }

    fn own_and_donors(&self) -> impl Iterator<Item = &Shard> {
        [&***self.miss.shard].into_iter().chain(self.state.donors(self.miss))
    }
}

impl StreamMemory for Gatherer<'_> {
    type Backing = PageTable;

    fn backing(&self) -> &PageTable {
        &self.state.table
    }

    fn backing_mut(&mut self) -> &mut PageTable {
        &mut self.state.table
    }

    fn with_heaps<T>(&self, body: impl FnOnce(&mut Heaps, u64) -> T) -> T {
        let shard = self.miss.shard;
        shard.state.with(|state| {
            // The policy may add pages that stay idle, in part or after a failure.
            shard.mark_dirty(state);
            body(&mut state.heaps, shard.timeline.now())
        })
    }

    fn allocated(&self) -> u64 {
        self.miss.shard.usage.allocated.now()
    }

    fn allocations(&self) -> u64 {
        self.state.placed_by_last_sweep()
    }

    fn demand_with(&self, len: u64) -> u64 {
        self.state.demand_with(len)
    }

    fn idle_small_bytes(&self) -> u64 {
        let idle = |shard: &Shard| {
            shard
                .state
                .with(|state| state.heaps[Class::Small].free_len() + state.heaps.recent_bytes())
        };
        let in_shards: u64 = self.own_and_donors().map(idle).sum();
        self.state.unowned[Class::Small].free_len() + in_shards
    }

    fn take_from_small(&self, pick: Pick<'_>) -> Result<()> {
        let shard = self.miss.shard;
        for holder in self.own_and_donors() {
            give(shard, Class::Large, take_safe(holder, Class::Small, pick, Some(shard))?);
        }
        Ok(())
    }

    fn release_idle_large(&mut self, bytes: u64) -> Result<()> {
        if self.state.keeps_addresses {
            return Ok(());
        }
        self.take_unowned(Class::Large, Class::Large);
        let mut pages = Vec::new();
        for holder in self.own_and_donors() {
            let pick = Pick::BestFit(self.state.pages().holds_a_page(), u64::MAX);
            let Some(hole) = take_safe(holder, Class::Large, pick, None)?.pop() else { continue };
            pages = self.state.pages().last_within(hole.start..hole.start + hole.len, bytes);
            give(holder, Class::Large, hole.without(&pages));
            break;
        }
        self.state.table.release_each(pages)
    }

    fn shares_memory(&self) -> bool {
        self.state.reuse != Reuse::Never
    }

    fn take_unowned(&mut self, from: Class, to: Class) {
        give(self.miss.shard, to, self.state.take_unowned(from));
    }

    fn take_from_others(&mut self, class: Class) -> Result<()> {
        let mut donors = self.state.donors(self.miss);
        donors.try_for_each(|donor| pass(donor, class, Pick::Movable, self.miss.shard).map(drop))
    }

    fn place_large_in_idle(&mut self, need: Need) -> Attempt<Block> {
        let block = self.place_large_in_view(need)?;
        let has_seen_all = self.state.sweeps.is_sweeping() || self.miss.is_short();
        if block.is_some() || !self.shares_memory() || has_seen_all {
            return Ok(block);
        }
        self.place_large_in_dirty(need)
    }

    fn place_large_by_waiting(&mut self, need: Need) -> Attempt<Block> {
        if self.state.reuse != Reuse::Wait {
            return Ok(None);
        }
        let miss = Miss { need, ..*self.miss };
        self.state
            .place_by_waiting(&miss, Class::Large, 0..=u64::MAX, || place_large(miss.shard, need))
    }

    fn place_small_in_others(&mut self, Need { request, level, .. }: Need) -> Attempt<Block> {
        let shard = self.miss.shard;
        let place =
            || shard.with_flushed(|it| request.place(&mut it.heaps[Class::Small], level.search()));
        for donor in self.state.donors(self.miss) {
            if pass(donor, Class::Small, Pick::BestFit(request.span(), u64::MAX), shard)?
                && let Some(block) = place()
            {
                return Ok(Some(block));
            }
        }
        Ok(None)
    }
}

fn place_large(shard: &Shard, need: Need) -> Option<Block> {
    shard
        .state
        .with(|state| need.request.place(&mut state.heaps[Class::Large], need.level.search()))
}

/// Whether the shard has idle or pending memory that another stream's large block could use.
fn may_serve_large(state: &ShardState) -> bool {
    state.heaps[Class::Large].free_len() > 0
        || state.heaps[Class::Small].free_ranges(GRANULE).next().is_some()
        || !state.pending.is_empty()
}

/// Says whether all of a shard's free large memory has finished, and marks as such what has.
fn clear_finished_stamps(shard: &Shard) -> Result<bool> {
    let Some(newest) = newest(shard, Class::Large, Pick::All) else { return Ok(true) };
    let all_finished = shard.timeline.poll(newest)?;
    shard.state.with(|state| state.heaps[Class::Large].clear_stamps(shard.timeline.finished()));
    Ok(all_finished)
}
