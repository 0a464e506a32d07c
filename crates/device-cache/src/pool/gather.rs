//! Bringing idle memory to the stream that needs a large block.

use gpu_sys::Result;
use vramp_placement::{Block, FreeRange};

use super::exchange::{Pick, give, pass, take_safe};
use super::{Effort, Miss, State};
use crate::Reuse;
use crate::backing::{Attempt, sizing};
use crate::request::{Class, MIB};
use crate::shard::Shard;

impl State {
    /// Places the request in the shard's own memory, or with what others can spare.
    pub(super) fn place_in_idle(&mut self, miss: &Miss<'_>) -> Attempt<Block> {
        let shard = miss.shard();
        let place = || {
            shard
                .state
                .with(|state| miss.request.place(&mut state.heaps[Class::Large], miss.search()))
        };
        give(shard, Class::Large, self.take_unowned(Class::Large));
        let block = self.place_with_safe_memory(miss, place)?;
        if block.is_some() {
            return Ok(block);
        }
        self.reclaim_from_small(miss)?;
        match self.reuse {
            Reuse::Wait => self.place_by_waiting(miss, Class::Large, 0..=u64::MAX, place),
            _ => Ok(None),
        }
    }

    fn place_with_safe_memory(
        &mut self,
        miss: &Miss<'_>,
        place: impl Fn() -> Option<Block>,
    ) -> Attempt<Block> {
        let shard = miss.shard();
        let was_out_of_turn = shard.state.with(|state| std::mem::take(&mut state.out_of_turn));
        if self.donors(miss).next().is_none() {
            return Ok(place());
        }
        if !was_out_of_turn && let Some(block) = place() {
            return Ok(Some(block));
        }
        let (stream, now) = (shard.key.0, self.placed());
        // A stream whose own memory is still busy is running beside the others, whatever the host
        // does. What it took would merge with that memory, and be busy for nothing.
        if self.alternation.is_turn_of(stream, now) && clear_finished_stamps(shard)? {
            self.alternation.note_taking(stream, now);
            for donor in self.donors(miss) {
                donor.state.with(|state| state.out_of_turn = true);
                pass(donor, Class::Large, Pick::All, shard)?;
            }
            return Ok(place());
        }
        if was_out_of_turn && let Some(block) = place() {
            return Ok(Some(block));
        }
        let (mut took_any, mut block) = (false, None);
        'search: for pick in [Pick::BestFit(miss.request.span(), u64::MAX), Pick::All] {
            for donor in self.donors(miss) {
                if pass(donor, Class::Large, pick, shard)? {
                    (took_any, block) = (true, place());
                    if block.is_some() {
                        break 'search;
                    }
                }
            }
        }
        if took_any {
            self.alternation.note_taking(stream, now);
        }
        Ok(block)
    }

    /// Takes back what small blocks have borrowed, and their own pages if many of those are idle.
    fn reclaim_from_small(&mut self, miss: &Miss<'_>) -> Result<()> {
        let shard = miss.shard();
        let has_surplus = self.store.reserved_for(Class::Small) > sizing::SMALL_ALLOWANCE
            && self.idle_small_bytes() > sizing::SMALL_ALLOWANCE;
        let is_borrowed = |range: &FreeRange| self.store.class_at(range.start) == Class::Large;
        let pick = match miss.effort {
            Effort::Utmost | Effort::LastResort => Pick::MOVABLE,
            Effort::Usual if has_surplus => {
                Pick::Where { min_len: sizing::GRANULE, wanted: &|_| true }
            }
            Effort::Usual if self.lent_to_small => {
                Pick::Where { min_len: MIB, wanted: &is_borrowed }
            }
            Effort::Usual => return Ok(()),
        };
        for holder in [shard].into_iter().chain(self.donors(miss)) {
            give(shard, Class::Large, take_safe(holder, Class::Small, pick, Some(shard))?);
        }
        if has_surplus || miss.effort >= Effort::Utmost {
            give(shard, Class::Large, self.take_unowned(Class::Small));
        }
        Ok(())
    }

    fn idle_small_bytes(&self) -> u64 {
        let idle = |shard: &Shard| {
            shard.state.with(|state| state.heaps[Class::Small].free_len() + state.recent.bytes())
        };
        self.unowned[Class::Small].free_len() + self.shards.iter().map(|it| idle(it)).sum::<u64>()
    }
}

/// Says whether all of a shard's free large memory has finished, and marks as such what has.
fn clear_finished_stamps(shard: &Shard) -> Result<bool> {
    let Some(newest) = Pick::All.newest(shard, Class::Large) else { return Ok(true) };
    let all_finished = shard.timeline.poll(newest)?;
    shard.state.with(|state| state.heaps[Class::Large].clear_stamps(shard.timeline.finished()));
    Ok(all_finished)
}
