//! Placing blocks in a private pool's memory.
//!
//! This happens once for each block of a graph, so it looks at every hole and takes the best.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::{DevicePtr, Result, StreamId};
use rangemap::RangeMap;
use vramp_placement::Extent;

use super::PoolId;
use super::lanes::Lanes;
use crate::backing::{
    Attempt, Gap, Growth, Purpose, Remedy, Shortfall, Store, ViewUses, Views, sizing,
};
use crate::pool::Pool;
use crate::request::{Class, Request};

/// Where a block is.
#[derive(Clone)]
pub(super) struct Place {
    pub ptr: DevicePtr,
    /// Its bytes, by their home addresses.
    pub pieces: Vec<Range<u64>>,
    /// The view that joins them. It stays mapped while anything holds this.
    pub view: Option<Arc<ViewUses>>,
}

pub(super) struct Space {
    pub store: Store,
    pub views: Views,
    /// Each with the region of its extent, so that segments do not merge.
    pub free: RangeMap<u64, u64>,
    /// A longer request gets a segment of its own.
    max_split_size: u64,
}

impl Place {
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(Gap::size).sum()
    }
}

impl Space {
    pub fn new(parent: &Pool, id: PoolId) -> Self {
        let (device, budget) = (&parent.device, parent.family.budget.clone());
        let store = Store::new(device, &parent.config, budget, Purpose::Graphs(id));
        let max_split_size = parent.config.max_split_size.filter(|_| !store.has_pages());
        Self {
            store,
            views: Views::new(device, &parent.config, Purpose::Graphs(id)),
            free: RangeMap::new(),
            max_split_size: max_split_size.map_or(u64::MAX, |size| size as u64),
        }
    }

    /// Finds room that `lane` may use, growing freely up to `ceiling` bytes.
    pub fn find(
        &mut self,
        (lanes, lane): (&Lanes, StreamId),
        request: Request,
        ceiling: u64,
    ) -> Attempt<Place> {
        loop {
            let is_oversize = request.size > self.max_split_size;
            let holes: Vec<_> = (self.free.iter())
                .filter(|(range, _)| {
                    is_oversize == (self.store.class_at(range.start) == Class::Whole)
                })
                .flat_map(|(range, _)| lanes.usable(lane, range.clone()))
                .collect();
            let outcome = match request.class() {
                _ if is_oversize => self.find_whole(&holes, request)?,
                Class::Small => self.find_small(&holes, request, ceiling)?,
                _ => self.find_large(&holes, request, ceiling)?,
            };
            match outcome {
                Found::Place(place) => return Ok(Some(place)),
                Found::Grown(Extent { start, len, region, .. }) => {
                    self.free.insert(start..start + len, region)
                }
                Found::Nothing => return Ok(None),
            }
        }
    }

    pub fn is_free(&self, place: &Place) -> bool {
        place.pieces.iter().all(|piece| self.free.gaps(piece).next().is_none())
    }

    pub fn take(&mut self, place: &Place) {
        place.pieces.iter().for_each(|piece| self.free.remove(piece.clone()));
    }

    pub fn put_back(&mut self, place: &Place) {
        for piece in &place.pieces {
            let has_pages = self.store.has_pages();
            let region = if has_pages { 0 } else { self.store.home_around(piece.start).start };
            self.free.insert(piece.clone(), region);
        }
    }

    fn find_whole(&mut self, holes: &[Range<u64>], request: Request) -> Result<Found> {
        let (len, align) = (request.span(), request.align);
        let fits = |hole: &&Range<u64>| (len..=len + sizing::UNSPLIT_SLACK).contains(&hole.size());
        if let Some(hole) = holes.iter().filter(fits).min_by_key(|hole| hole.size()) {
            let (ptr, pieces) = (hole.start.next_multiple_of(align), vec![hole.clone()]);
            return Ok(Found::Place(Place { ptr, pieces, view: None }));
        }
        let least = len.next_multiple_of(sizing::GRANULE);
        Ok(self.store.grow(Growth { class: Class::Whole, at: None, least, request: len })?.into())
    }

    /// Outputs are mostly small, and one that stays in a large page keeps that from being joined.
    /// So small blocks have a few pages of their own, and use large ones only beyond those.
    fn find_small(
        &mut self,
        holes: &[Range<u64>],
        request: Request,
        ceiling: u64,
    ) -> Result<Found> {
        if let Some(place) = self.best_fit(holes, request, Class::Small) {
            return Ok(Found::Place(place));
        }
        let len = request.span();
        if self.store.reserved_for(Class::Small) <= self.store.reserved() / 128
            && let Some(extent) = self.store.grow(Growth {
                class: Class::Small,
                at: None,
                least: len,
                request: len,
            })?
        {
            return Ok(Found::Grown(extent));
        }
        self.find_large(holes, request, ceiling)
    }

    fn find_large(
        &mut self,
        holes: &[Range<u64>],
        request: Request,
        ceiling: u64,
    ) -> Result<Found> {
        let fit = |class| self.best_fit(holes, request, class);
        if let Some(place) = fit(Class::Large).or_else(|| fit(Class::Small)) {
            return Ok(Found::Place(place));
        }
        let shortfall = Shortfall { holes, request, may_stitch: self.store.has_pages(), ceiling };
        Ok(match shortfall.remedy(&mut self.store, &mut self.views)? {
            Some(Remedy::Stitched(run)) => {
                Found::Place(Place { ptr: run.ptr, pieces: run.pieces, view: Some(run.view) })
            }
            Some(Remedy::Grown(extent)) => Found::Grown(extent),
            None => Found::Nothing,
        })
    }

    fn best_fit(&self, holes: &[Range<u64>], request: Request, class: Class) -> Option<Place> {
        let start_in = |hole: &Range<u64>| hole.start.next_multiple_of(request.align);
        let fits = |hole: &&Range<u64>| {
            start_in(hole) + request.size <= hole.end && self.store.class_at(hole.start) == class
        };
        let ptr = start_in(holes.iter().filter(fits).min_by_key(|hole| hole.size())?);
        Some(Place { ptr, pieces: std::iter::once(ptr..ptr + request.size).collect(), view: None })
    }
}

enum Found {
    Place(Place),
    Grown(Extent),
    Nothing,
}

impl From<Option<Extent>> for Found {
    fn from(extent: Option<Extent>) -> Self {
        extent.map_or(Self::Nothing, Self::Grown)
    }
}
