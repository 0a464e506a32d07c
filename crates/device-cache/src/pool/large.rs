//! Finding room for a large block.

use vramp_placement::{Block, Search};

use super::holes::Holes;
use super::{Miss, State};
use crate::backing::{Attempt, Remedy, Shortfall, sizing};
use crate::holding::Holding;
use crate::request::Class;

impl State {
    pub(crate) fn place_large(&mut self, miss: &Miss<'_>) -> Attempt<Holding> {
        match self.place_in_idle(miss)? {
            Some(block) => Ok(Some(Holding::block(block))),
            None => self.stitch_or_grow(miss, self.store.has_pages()),
        }
    }

    pub(super) fn place_in_one_piece(&mut self, miss: &Miss<'_>) -> Attempt<Block> {
        match self.place_in_idle(miss)? {
            Some(block) => Ok(Some(block)),
            None => Ok(self
                .stitch_or_grow(miss, false)?
                .map(|it| Block { id: it.block, start: it.ptr })),
        }
    }

    /// Up to how many reserved bytes the pool may grow freely for a request of `len`.
    pub(super) fn relaxed_ceiling(&self, len: u64) -> u64 {
        let demand = self.demand.max(self.allocated() + len);
        sizing::relaxed_ceiling(demand, self.store.outstanding() as u64, self.views.pages_moved)
    }

    fn stitch_or_grow(&mut self, miss: &Miss<'_>, may_stitch: bool) -> Attempt<Holding> {
        let (shard, request) = (miss.shard(), miss.request);
        let (mut holes, mut grown) = (Holes::default(), None);
        let outcome = loop {
            let block = shard.state.with(|state| {
                let heap = &mut state.heaps[Class::Large];
                holes.put_back(heap);
                grown.take().into_iter().for_each(|extent| heap.attach(extent));
                request.place(heap, Search::Full).or_else(|| {
                    holes = Holes::claim(heap, request.span(), miss.effort);
                    None
                })
            });
            if let Some(block) = block {
                return Ok(Some(Holding::block(block)));
            }
            let ceiling = self.relaxed_ceiling(request.span());
            let shortfall = Shortfall { holes: holes.as_slice(), request, may_stitch, ceiling };
            match shortfall.remedy(&mut self.store, &mut self.views) {
                Ok(Some(Remedy::Grown(extent))) => grown = Some(extent),
                Ok(Some(Remedy::Stitched(run))) => break Ok(Some(run)),
                Ok(None) => break Ok(None),
                Err(error) => break Err(error),
            }
        };
        shard.state.with(|state| {
            let heap = &mut state.heaps[Class::Large];
            let Ok(Some(run)) = outcome else {
                holes.put_back(heap);
                return outcome.map(|_| None);
            };
            Ok(Some(Holding::stitched(
                run.ptr,
                request.size,
                holes.carve(heap, run.pieces),
                run.view,
            )))
        })
    }
}
