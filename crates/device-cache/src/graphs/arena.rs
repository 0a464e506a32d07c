//! A private pool's books: its live blocks, its users, and what each of those needs to stay mapped.
//!
//! The lock is taken before a launch order's, and no buffer or user is dropped under it.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use gpu_sys::{CaptureId, DevicePtr, Stream, StreamId};
use rangemap::RangeSet;

use super::lanes::{Lanes, Point};
use super::order::Order;
use super::space::{Place, Space};
use super::{PoolId, Tie};
use crate::backing::{Attempt, ViewUses};
use crate::lock::lock;
use crate::pool::Pool;
use crate::record::padding::unpadded;
use crate::record::{Event, Recording, Tap};
use crate::request::Request;
use crate::stats::Gauge;
use crate::timeline::Moment;
use crate::tracking::CallSite;

/// A private pool. Its users, its buffers and its pending releases hold it.
pub(crate) struct Arena {
    pub(super) id: PoolId,
    /// Dropped before the parent, so that the trace closes the two in that order.
    pub recording: Option<Recording>,
    /// Whose settings and limit it shares, and whose trims cover it.
    pub parent: Arc<Pool>,
    pub(super) order: Arc<Order>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub space: Space,
    pub live: BTreeMap<DevicePtr, Block>,
    pub allocated: Gauge,
    /// One for each user, by rising age.
    pub claims: BTreeMap<ClaimId, Claim>,
    claims_made: ClaimId,
    pub has_route: bool,
    pub open: Option<Open>,
    /// Work outside the graphs that may still use freed blocks.
    pub freed_work: Vec<Moment>,
    /// Rises with each free and each deferred release. Only the latest of those knows all the work.
    pub hand_backs: u64,
    tap: Option<Tap>,
}

#[derive(Clone)]
pub(super) struct Block {
    pub len: usize,
    pub place: Place,
    pub stream: Stream,
    pub location: &'static Location<'static>,
    /// Set if the cache tracks.
    pub site: Option<Arc<CallSite>>,
    /// The graphs that had used its bytes for something else before it was placed.
    pub overlaps: Vec<ClaimId>,
    pub tie: Weak<Tie>,
}

/// The capture that is allocating.
pub(super) struct Open {
    pub capture: CaptureId,
    claim: ClaimId,
    pub lanes: Lanes,
}

pub(super) type ClaimId = u64;

/// The stream and the code that ask for a block.
pub(super) type Asker<'a> = (&'a Stream, &'static Location<'static>, Option<&'a Arc<CallSite>>);

/// The memory that a user may touch, which is therefore never released or unmapped.
#[derive(Default)]
pub(super) struct Claim {
    pub is_graph: bool,
    pub homes: RangeSet<u64>,
    views: Vec<Arc<ViewUses>>,
}

/// A handle, a capture with its graph, or a saved layout.
pub(super) struct User {
    pub arena: Arc<Arena>,
    pub claim: ClaimId,
}

impl Arena {
    pub(super) fn new(parent: &Arc<Pool>) -> Arc<Self> {
        let recording = parent.recording.as_ref().map(Recording::add_private_pool);
        let id = PoolId::next();
        let state = State {
            space: Space::new(parent, id),
            live: BTreeMap::new(),
            allocated: Gauge::default(),
            claims: BTreeMap::new(),
            claims_made: 0,
            has_route: false,
            open: None,
            freed_work: Vec::new(),
            hand_backs: 0,
            tap: recording.as_ref().map(|recording| recording.tap.clone()),
        };
        let (order, state) = (Order::new(&parent.family.graphs), Mutex::new(state));
        let arena = Arc::new(Self { id, recording, parent: parent.clone(), order, state });
        parent.family.add_private(&arena);
        arena
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn mark_awaited(&self) {
        self.order.mark_awaited();
    }

    /// As `Pool::note`.
    pub(super) fn note(&self, event: impl FnOnce(u32) -> Event) {
        if let Some(Recording { tap, .. }) = &self.recording {
            tap.note(event(tap.pool));
        }
    }

    /// The user of a capture that now begins to allocate.
    pub(super) fn open(self: &Arc<Self>, capture: CaptureId, origin: StreamId) -> User {
        let mut state = self.state();
        // By bare pointers, the graph may use any buffer that an earlier one has left.
        let user = state.add_user(self, true);
        let mut lanes = Lanes::default();
        lanes.now(origin);
        state.open = Some(Open { capture, claim: user.claim, lanes });
        user
    }
}

impl State {
    /// A user that claims the blocks which are live now.
    pub fn add_user(&mut self, arena: &Arc<Arena>, is_graph: bool) -> User {
        let mut claim = Claim { is_graph, ..Claim::default() };
        self.live.values().for_each(|block| claim.add(&block.place));
        self.claims_made += 1;
        self.claims.insert(self.claims_made, claim);
        User { arena: arena.clone(), claim: self.claims_made }
    }

    pub fn lanes_of(&mut self, capture: CaptureId) -> Option<&mut Lanes> {
        self.open.as_mut().filter(|open| open.capture == capture).map(|open| &mut open.lanes)
    }

    /// Places a block for a stream of the open capture.
    pub fn place(&mut self, size: (usize, Request), asker: Asker<'_>) -> Attempt<Place> {
        let Some(mut open) = self.open.take() else { return Ok(None) };
        open.lanes.now(asker.0.id());
        let placed = self.place_beside(&open.lanes, size, asker);
        if let Ok(Some(place)) = &placed {
            self.claims.entry(open.claim).and_modify(|claim| claim.add(place));
        }
        self.open = Some(open);
        placed
    }

    /// Places a block in bytes that `lanes` do not bar to its stream.
    pub fn place_beside(
        &mut self,
        lanes: &Lanes,
        (len, request): (usize, Request),
        (stream, location, site): Asker<'_>,
    ) -> Attempt<Place> {
        let demand = self.allocated.peak().max(self.allocated.now() + request.size);
        let ceiling = demand + demand / 200;
        let Some(place) = self.space.find((lanes, stream.id()), request, ceiling)? else {
            return Ok(None);
        };
        let overlaps = self.graphs_over(&place).collect();
        self.insert(Block {
            len,
            place: place.clone(),
            stream: stream.clone(),
            location,
            site: site.cloned(),
            overlaps,
            tie: Weak::new(),
        });
        Ok(Some(place))
    }

    /// The graphs that may touch any of these bytes.
    pub fn graphs_over(&self, place: &Place) -> impl Iterator<Item = ClaimId> {
        let touches = |claim: &Claim| place.pieces.iter().any(|it| claim.homes.overlaps(it));
        self.claims.iter().filter(move |(_, it)| it.is_graph && touches(it)).map(|(&id, _)| id)
    }

    pub fn insert(&mut self, block: Block) {
        self.space.take(&block.place);
        self.allocated.add_locked(block.place.size());
        if let Some(tap) = &self.tap {
            let (key, len, stream) = (block.place.ptr, unpadded(block.len), block.stream.id());
            let mut entry = tap.entry();
            entry.push_site(block.site.as_ref());
            entry.push(Event::Alloc { key, len, stream, pool: tap.pool });
        }
        self.live.insert(block.place.ptr, block);
    }

    /// Frees a block after `eager` work, and after `captured` work of the open capture. If that is
    /// not known, any stream of the capture may have used it.
    pub fn remove(&mut self, ptr: DevicePtr, eager: &[Moment], captured: Option<Vec<Point>>) {
        let Some(Block { place, .. }) = self.live.remove(&ptr) else { return };
        self.tap.iter().for_each(|tap| tap.note(Event::Free { key: ptr }));
        self.hand_backs += 1;
        self.allocated.sub_locked(place.size());
        self.space.put_back(&place);
        if let Some(Open { lanes, .. }) = &mut self.open {
            let after = captured.unwrap_or_else(|| lanes.all_now());
            place.pieces.iter().for_each(|piece| lanes.note_free(piece.clone(), after.clone()));
        }
        self.freed_work.retain(|moment| moment.timeline.finished() < moment.stamp);
        eager.iter().for_each(|moment| moment.merge_into(&mut self.freed_work));
        place.view.iter().for_each(|view| view.record(eager.iter().cloned()));
    }
}

impl Claim {
    pub fn add(&mut self, place: &Place) {
        self.homes.extend(place.pieces.iter().cloned());
        if let Some(view) = &place.view
            && !self.views.iter().any(|known| Arc::ptr_eq(known, view))
        {
            self.views.push(view.clone());
        }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if self.arena.parent.device.origin().is_forked() {
            return std::mem::forget(self.arena.clone());
        }
        self.arena.state().claims.remove(&self.claim);
        self.arena.hand_back_if_unused();
    }
}
