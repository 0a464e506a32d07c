//! Placing blocks in a graph pool.

use std::collections::BTreeMap;
use std::ops::Range;

use super::backing::{Attempt, Backing, Growth, Recurrence, grow_up_to};
use super::place::Place;
use super::shortfall::{Outcome, Shortfall, find_alias, has_block_of, note_miss};
use super::spill::{self, Step};
use super::stream::Need;
use crate::heap::{BlockId, Extent, FreeRange, Heap};
use crate::holes::{Hole, enough_of};
use crate::request::{ByClass, Class, ReclaimLevel, Request};
use crate::sizing::{GRANULE, UNSPLIT_SLACK, segment_len};

/// How a graph pool cuts its memory into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cutting {
    /// In as little memory as it can. A request longer than this gets a segment of its own.
    TightUpTo(u64),
    /// From segments of the lengths that PyTorch's allocator asks for, as code that supplies them expects.
    AsPyTorch,
}

/// The free and the used ranges of a graph pool. All its streams share them.
#[derive(Debug)]
pub struct GraphSpace {
    heaps: ByClass<Heap>,
    /// The pieces in use, by their start.
    used: BTreeMap<u64, (Class, BlockId)>,
    cutting: Cutting,
    /// How many blocks it has been asked for.
    requests: u64,
}

enum Found<A> {
    Place(Place<A>),
    Grown(Extent),
}

impl GraphSpace {
    /// A space with no memory.
    pub fn new(cutting: Cutting) -> Self {
        Self { heaps: ByClass::default(), used: BTreeMap::new(), cutting, requests: 0 }
    }

    /// Takes room for a block. `usable` gives the parts of a free range that the block's stream may
    /// use, and `demand` is the most bytes that the pool has had live, with this block.
    pub fn place<B: Backing, I: Iterator<Item = Range<u64>>>(
        &mut self,
        backing: &mut B,
        (request, level): (Request, ReclaimLevel),
        (demand, is_captured): (u64, bool),
        usable: impl Fn(Range<u64>) -> I + Copy,
    ) -> Attempt<Place<B::Alias>, B::Error> {
        self.requests += 1;
        let mut recurrence = is_captured.then_some(Recurrence::Captured);
        let need = Need { request, level, limit: u64::MAX };
        loop {
            let found = match self.cutting {
                Cutting::AsPyTorch => self.find_in_segments(backing, need, usable)?,
                Cutting::TightUpTo(most) if request.size > most => {
                    self.find_whole(backing, request, usable)?
                }
                Cutting::TightUpTo(_) => self.find_split(
                    backing,
                    need,
                    (demand + demand / 200, &mut recurrence),
                    usable,
                )?,
            };
            match found {
                Some(Found::Grown(extent)) => {
                    self.attach(backing.map().around(extent.start).class, extent);
                }
                Some(Found::Place(place)) => return Ok(Some(place)),
                None => return Ok(None),
            }
        }
    }

    /// The same when the device has no room for all of it, with the missing bytes in host pages.
    pub fn place_spilled<B: Backing, I: Iterator<Item = Range<u64>>>(
        &mut self,
        backing: &mut B,
        request: Request,
        usable: impl Fn(Range<u64>) -> I + Copy,
    ) -> Attempt<Place<B::Alias>, B::Error> {
        loop {
            let holes =
                |class| self.heaps[class].free_ranges(0).flat_map(move |hole| usable(hole.range()));
            let device = Vec::from_iter(holes(Class::Large).chain(holes(Class::Small)));
            let host = Vec::from_iter(holes(Class::Spilled));
            match spill::next_step(backing, (&device, &host), request, u64::MAX)? {
                Some(Step::Grown(class, extent)) => self.attach(class, extent),
                Some(Step::Placed(place)) => {
                    self.take(&place);
                    return Ok(Some(place));
                }
                None => return Ok(None),
            }
        }
    }

    /// Adds new memory, which was got for blocks of `class`.
    pub fn attach(&mut self, class: Class, extent: Extent) {
        self.heaps[class].attach(extent);
    }

    /// Its heaps.
    pub fn heaps(&self) -> &ByClass<Heap> {
        &self.heaps
    }

    /// Whether all bytes of a place are free.
    pub fn is_free<A>(&self, place: &Place<A>) -> bool {
        place.pieces.iter().all(|piece| self.hole_around(piece).is_some())
    }

    /// Takes the bytes of a place that [is free](Self::is_free).
    pub fn take<A>(&mut self, place: &Place<A>) {
        for piece in &place.pieces {
            if let Some((class, hole)) = self.hole_around(piece) {
                self.carve(class, &hole, piece.clone());
            }
        }
    }

    /// Frees them again.
    pub fn put_back<A>(&mut self, place: &Place<A>) {
        for (class, id) in place.pieces.iter().filter_map(|piece| self.used.remove(&piece.start)) {
            self.heaps[class].free(id, 0);
        }
    }

    /// Forgets free addresses, whose pages are about to be released.
    pub fn detach(&mut self, range: Range<u64>) {
        if let Some((class, hole)) = self.hole_around(&range) {
            let block = self.heaps[class].carve(&hole, range);
            self.heaps[class].detach(block.id);
        }
    }

    /// All free ranges.
    pub fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        self.heaps.0.iter().flat_map(|heap| heap.free_ranges(0)).map(|hole| hole.range())
    }

    fn find_whole<B: Backing, I: Iterator<Item = Range<u64>>>(
        &mut self,
        backing: &mut B,
        request: Request,
        usable: impl Fn(Range<u64>) -> I,
    ) -> Attempt<Found<B::Alias>, B::Error> {
        let len = request.span();
        let fits =
            |it: &FreeRange| it.len <= len + UNSPLIT_SLACK && usable(it.range()).eq([it.range()]);
        let Some(hole) =
            self.heaps[Class::Whole].free_ranges(len).filter(fits).min_by_key(|it| it.len)
        else {
            let growth = Growth::of(Class::Whole, len.next_multiple_of(GRANULE), u64::MAX);
            return Ok(backing.grow(growth)?.map(Found::Grown));
        };
        self.carve(Class::Whole, &hole, hole.range());
        let ptr = hole.start.next_multiple_of(request.align);
        Ok(Some(Found::Place(Place { ptr, pieces: vec![hole.range()], alias: None })))
    }

    fn find_in_segments<B: Backing, I: Iterator<Item = Range<u64>>>(
        &mut self,
        backing: &mut B,
        need: Need,
        usable: impl Fn(Range<u64>) -> I,
    ) -> Attempt<Found<B::Alias>, B::Error> {
        let (class, span) = (need.request.class(), need.request.span());
        // Each new segment is a call of other code, so no hole is overlooked.
        let thorough = Need { level: ReclaimLevel::Thorough, ..need };
        if let Some(place) = self.take_best_fit(class, thorough, usable) {
            return Ok(Some(Found::Place(place)));
        }
        let len =
            if class == Class::Small { span } else { segment_len(span) }.next_multiple_of(GRANULE);
        Ok(grow_up_to(backing, Growth::of(class, len, need.limit), (len, len))?.map(Found::Grown))
    }

    fn find_split<B: Backing, I: Iterator<Item = Range<u64>>>(
        &mut self,
        backing: &mut B,
        need: Need,
        (ceiling, recurrence): (u64, &mut Option<Recurrence>),
        usable: impl Fn(Range<u64>) -> I + Copy,
    ) -> Attempt<Found<B::Alias>, B::Error> {
        let (request, len) = (need.request, need.request.span());
        // Outputs are mostly small, and one that stays in a large page keeps that from being joined.
        // So small blocks have a few pages of their own, and use large ones only beyond those.
        if request.class() == Class::Small {
            if let Some(place) = self.take_best_fit(Class::Small, need, usable) {
                return Ok(Some(Found::Place(place)));
            }
            if backing.map().reserved_for(Class::Small) <= backing.map().reserved() / 128
                && let Some(extent) = backing.grow(Growth::of(Class::Small, len, need.limit))?
            {
                return Ok(Some(Found::Grown(extent)));
            }
        }
        let classes = [Class::Large, Class::Small];
        if let Some(place) = classes.iter().find_map(|&it| self.take_best_fit(it, need, usable)) {
            return Ok(Some(Found::Place(place)));
        }

        let longest =
            |class| self.heaps[class].free_ranges(0).flat_map(move |it| usable(it.range()));
        let enough = classes.into_iter().flat_map(|it| enough_of(longest(it), len, need.level));
        let mut holes: Vec<_> = enough.collect();
        holes.sort_unstable_by_key(|hole| hole.start);
        let may_stitch = backing.map().has_pages();
        let outcome = match find_alias(backing, &holes, request) {
            Some(run) => Some(Outcome::Stitched(run)),
            None => {
                let recurrence = *recurrence.get_or_insert_with(|| {
                    let is_live = has_block_of(&self.heaps[Class::Large], request.size);
                    note_miss(backing, (request.size, self.requests), is_live)
                });
                Shortfall { holes: &holes, need, may_stitch, ceiling, recurrence, own_run: None }
                    .stitch_or_grow(backing)?
            }
        };
        Ok(outcome.map(|outcome| match outcome {
            Outcome::Grown(extent) => Found::Grown(extent),
            Outcome::Stitched(run) => {
                let place = Place { ptr: run.ptr, pieces: run.pieces, alias: Some(run.alias) };
                self.take(&place);
                Found::Place(place)
            }
        }))
    }

    /// It asks the heap, and looks at other holes only if the stream may not use all of that one,
    /// or the alignment is in the way.
    fn take_best_fit<A, I: Iterator<Item = Range<u64>>>(
        &mut self,
        class: Class,
        Need { request, level, .. }: Need,
        usable: impl Fn(Range<u64>) -> I,
    ) -> Option<Place<A>> {
        let heap = &self.heaps[class];
        let start_in = |part: &Range<u64>| part.start.next_multiple_of(request.align);
        let fits = |part: &Range<u64>| start_in(part) + request.size <= part.end;
        let parts = |hole: FreeRange| usable(hole.range()).filter(fits).map(move |it| (hole, it));
        let best = heap.best_fit(request.size, level.search())?;
        let (hole, part) =
            parts(best).find(|(hole, part)| hole.range() == *part).or_else(|| {
                heap.free_ranges(request.size)
                    .flat_map(parts)
                    .min_by_key(|(_, it)| (it.size(), it.start))
            })?;
        let piece = start_in(&part)..start_in(&part) + request.size;
        self.carve(class, &hole, piece.clone());
        Some(Place { ptr: piece.start, pieces: vec![piece], alias: None })
    }

    fn carve(&mut self, class: Class, hole: &FreeRange, piece: Range<u64>) {
        self.used.insert(piece.start, (class, self.heaps[class].carve(hole, piece).id));
    }

    /// A hole begins either where a piece in use ends, or where a span begins.
    fn hole_around(&self, range: &Range<u64>) -> Option<(Class, FreeRange)> {
        let after_piece = (self.used.range(..=range.start).next_back())
            .and_then(|(_, &(class, id))| Some((class, self.heaps[class].free_above(id)?)));
        let at_span_start = (Class::ALL.into_iter())
            .filter_map(|class| Some((class, self.heaps[class].free_at_span_start(range.start)?)));
        let mut candidates = after_piece.into_iter().chain(at_span_start);
        candidates.find(|(_, hole)| hole.start <= range.start && range.end <= hole.end())
    }
}
