//! Finding room for a small block: pages of its own while little is wasted, else a loan.

use vramp_placement::{Block, Extent};

use super::exchange::{Pick, take_finished};
use super::large::Stitching;
use super::store::Growth;
use super::{Attempt, Effort, Placement, State, sizing};
use crate::request::{Class, Request};
use crate::shard::Shard;

impl State {
    pub(super) fn place_small(
        &mut self,
        shard: &Shard,
        request: Request,
        effort: Effort,
    ) -> Attempt<Block> {
        let place = |extents: Vec<Extent>| {
            shard.state.with(|state| {
                shard.flush_recent(state);
                let heap = &mut state.heaps[Class::Small];
                extents.into_iter().for_each(|extent| heap.attach(extent));
                request.place(heap)
            })
        };
        if let Some(block) = place(self.take_unowned(Class::Small)) {
            return Ok(Some(block));
        }
        let len = request.span();
        if effort == Effort::Utmost {
            for other in self.others(shard) {
                if let Some(block) = place(take_finished(other, Class::Small, Pick::BestFit(len))?)
                {
                    return Ok(Some(block));
                }
            }
        }
        // A loan from a segment would keep the whole of it from the driver.
        if self.small_may_grow(len) || !self.store.has_pages() {
            let growth = Growth { class: Class::Small, at: None, least: len, request: len };
            if let Some(extent) = self.store.grow(growth)? {
                return Ok(place(vec![extent]));
            }
        }
        let slab = match effort {
            Effort::Usual => sizing::slab_len(len, shard.usage.allocated.now()),
            Effort::Utmost => len,
        };
        Ok(self.borrow(shard, slab, len, effort)?.and_then(|extent| place(vec![extent])))
    }

    /// Whether small blocks may have more pages of their own, rather than use idle large ones.
    fn small_may_grow(&self, len: u64) -> bool {
        let ceiling = sizing::relaxed_ceiling(self.demand.max(self.allocated() + len));
        self.store.reserved_for(Class::Small) + len <= sizing::SMALL_ALLOWANCE
            || self.store.reserved() + len <= ceiling + sizing::SMALL_ALLOWANCE / 2
    }

    /// Takes `slab` bytes from large blocks' memory, or `least` if that saves looking further.
    fn borrow(&mut self, shard: &Shard, slab: u64, least: u64, effort: Effort) -> Attempt<Extent> {
        let at_hand = shard.state.with(|state| {
            let heap = &mut state.heaps[Class::Large];
            heap.alloc(slab).or_else(|| heap.alloc(least))
        });
        let block = match at_hand {
            Some(block) => block,
            None => {
                match self.place_large(shard, Request::unaligned(slab), effort, Stitching::Never)? {
                    Some(Placement::Block(block)) => block,
                    _ => return Ok(None),
                }
            }
        };
        self.lent_to_small = true;
        let extent = shard.state.with(|state| state.heaps[Class::Large].detach(block.id));
        Ok(Some(Extent { stamp: shard.timeline.now(), ..extent }))
    }
}
