//! Finding room for a small block: pages of its own while little is wasted, else a loan.

use vramp_placement::{Block, Extent, Search};

use super::exchange::{Pick, give, pass};
use super::{Effort, Miss, State};
use crate::Reuse;
use crate::backing::{Attempt, Gap, Growth, sizing};
use crate::request::{Class, Request};
use crate::shard::Shard;

impl State {
    pub(crate) fn place_small(&mut self, miss: &Miss<'_>) -> Attempt<Block> {
        let (shard, len) = (miss.shard(), miss.request.span());
        let place_with = |extent: Option<Extent>| {
            shard.state.with(|state| {
                shard.flush_recent(state);
                let heap = &mut state.heaps[Class::Small];
                extent.into_iter().for_each(|extent| heap.attach(extent));
                // A new range that is only just long enough must not be overlooked.
                miss.request
                    .place(heap, if extent.is_some() { Search::Full } else { miss.search() })
            })
        };
        give(shard, Class::Small, self.take_unowned(Class::Small));
        if let Some(block) = place_with(None) {
            return Ok(Some(block));
        }
        // Within the allowance a page of its own is better: streams would keep taking from each other.
        let is_beyond_allowance =
            self.store.reserved_for(Class::Small) + len > sizing::SMALL_ALLOWANCE;
        if miss.effort >= Effort::Utmost || is_beyond_allowance {
            for donor in self.donors(miss) {
                if pass(donor, Class::Small, Pick::BestFit(len, u64::MAX), shard)?
                    && let Some(block) = place_with(None)
                {
                    return Ok(Some(block));
                }
            }
        }
        let held = self.small_bytes_open_to(shard);
        if self.small_may_grow(held, len) || !self.store.has_pages() {
            let growth = Growth { class: Class::Small, at: None, least: len, request: len };
            if let Some(extent) = self.store.grow_up_to(growth, sizing::small_step(held))? {
                return Ok(place_with(Some(extent)));
            }
        }
        // A loan from a segment keeps the whole of it from the driver.
        if !self.store.has_pages() && miss.effort < Effort::LastResort {
            return Ok(None);
        }
        Ok(self.borrow(miss)?.and_then(|extent| place_with(Some(extent))))
    }

    /// The bytes of small pages that a stream's growth is measured by. Those of streams that will
    /// not share them say nothing of its needs.
    fn small_bytes_open_to(&self, shard: &Shard) -> u64 {
        let all = self.store.reserved_for(Class::Small);
        if self.reuse != Reuse::Never {
            return all;
        }
        shard
            .state
            .with(|state| state.heaps[Class::Small].spans().map(|it| it.size()).sum::<u64>())
            .min(all)
    }

    /// Whether small blocks may have more pages of their own, rather than use idle large ones.
    fn small_may_grow(&self, held: u64, len: u64) -> bool {
        let ceiling = self.relaxed_ceiling(len);
        held + len <= sizing::SMALL_ALLOWANCE
            || self.store.reserved() + len <= ceiling + sizing::SMALL_ALLOWANCE / 2
    }

    /// Takes a slab from large blocks' memory, or less if that saves looking further.
    fn borrow(&mut self, miss: &Miss<'_>) -> Attempt<Extent> {
        let (shard, least) = (miss.shard(), miss.request.span());
        let slab = match miss.effort {
            Effort::Usual => sizing::slab_len(least, shard.usage.allocated.now()),
            Effort::Utmost | Effort::LastResort => least,
        };
        let at_hand = shard.state.with(|state| {
            let heap = &mut state.heaps[Class::Large];
            heap.alloc(slab).or_else(|| heap.alloc(least))
        });
        let block = match at_hand {
            Some(block) => Some(block),
            None => {
                self.place_in_one_piece(&Miss { request: Request::unaligned(slab), ..*miss })?
            }
        };
        Ok(block.map(|block| {
            self.lent_to_small = true;
            let extent = shard.state.with(|state| state.heaps[Class::Large].detach(block.id));
            Extent { stamp: shard.timeline.now(), ..extent }
        }))
    }
}
