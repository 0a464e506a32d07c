//! Buffers in a private pool: allocating one in a capture, and giving it back.

use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use gpu_sys::{CaptureId, DevicePtr, OpenCapture, Stream};

use super::lanes::Lanes;
use super::order::Follower;
use super::route::is_persistent;
use super::space::Place;
use super::{Arena, Tie};
use crate::backing::Attempt;
use crate::holding::{General, Holding};
use crate::instance::Lease;
use crate::lock::lock;
use crate::pool::Patience;
use crate::request::{Request, size_for};
use crate::snapshot::Refused;
use crate::timeline::Moment;
use crate::tracking::CallSite;
use crate::{Buffer, CaptureError, Instance, OutOfMemory, Result};

/// What a buffer of a private pool holds.
pub(crate) struct PrivateBlock {
    pub(super) arena: Arc<Arena>,
    ptr: DevicePtr,
    /// `None` if it comes from a saved layout.
    pub(super) born_in: Option<CaptureId>,
    /// The streams of that capture that use it, its own first.
    uses: Mutex<Vec<Use>>,
    /// Whether its stream follows the pool's launches from before it was placed.
    has_caught_up: AtomicBool,
    _follower: Arc<Follower>,
}

struct Use {
    /// `None` for one that cannot be named later.
    stream: Option<Stream>,
    /// The stamp of its last work on the block, once that is declared.
    last: Option<u64>,
}

impl Instance {
    /// Allocates on a stream that is being captured.
    #[track_caller]
    pub(crate) fn alloc_in_capture(
        &self,
        capture: &OpenCapture,
        (len, request): (usize, Request),
        patience: Patience,
    ) -> Result<Buffer> {
        let (lease, location) = (self.lease(), Location::caller());
        let session = lease.pool.family.graphs.session_of(capture)?.filter(|_| !is_persistent());
        let Some(arena) = session.as_ref().map(|session| session.arena()) else {
            let buffer = self.alloc_uncaptured(len, request, patience)?;
            return buffer.use_in(capture, self.stream(), None).map(|()| buffer);
        };
        let site = lease.pool.site_at(location);
        let attempt = || {
            let mut state = arena.state();
            match state.lanes_of(capture.id()) {
                Some(_) => state.place((len, request), (self.stream(), location, site.as_ref())),
                None => Ok(None),
            }
        };
        let place = match attempt()? {
            Some(place) => place,
            None if arena.state().lanes_of(capture.id()).is_none() => {
                return Err(CaptureError::NotCapturing.into());
            }
            None => arena.relieve(self, (len, site.as_ref()), patience, attempt)?,
        };
        let follower = Follower::new(&arena.order);
        let mut buffer = arena.buffer_at(lease, (len, &place), Some(capture.id()), follower);
        buffer.track(site);
        Ok(buffer)
    }
}

impl Arena {
    /// The buffer for a block that has just been placed.
    pub(super) fn buffer_at(
        self: &Arc<Self>,
        lease: &Lease,
        (len, place): (usize, &Place),
        born_in: Option<CaptureId>,
        follower: Arc<Follower>,
    ) -> Buffer {
        let tie = Tie::new(&lease.stream);
        tie.add_follower(&follower);
        self.state().live.entry(place.ptr).and_modify(|block| block.tie = Arc::downgrade(&tie));
        born_in.into_iter().for_each(|capture| tie.note_birth(capture, &lease.stream));
        let block = PrivateBlock {
            arena: self.clone(),
            ptr: place.ptr,
            born_in,
            uses: Mutex::new(vec![Use { stream: Some(lease.stream.clone()), last: None }]),
            has_caught_up: AtomicBool::new(born_in.is_none()),
            _follower: follower,
        };
        // It keeps the stream and the cache alive as any buffer does, but its bytes count here.
        lease.shard.state.with(|state| lease.shard.count_live(state, 0, 0));
        let holding = Holding::private(place.ptr, size_for(len), block, tie);
        // SAFETY: the shard has just counted it.
        unsafe { Buffer::new(lease, len, holding) }
    }

    /// Makes room for a request that `attempt` could not place, or refuses it.
    pub(super) fn relieve(
        self: &Arc<Self>,
        instance: &Instance,
        (len, site): (usize, Option<&Arc<CallSite>>),
        patience: Patience,
        attempt: impl Fn() -> Attempt<Place>,
    ) -> Result<Place> {
        let parent = &self.parent;
        let reclaim = |deadline| {
            parent.trim_family(parent.outlast_free_guards(deadline)).and_then(|()| attempt())
        };
        let refused = Refused { stream: instance.stream(), site, patience, arena: Some(self) };
        (parent.relieve(len, patience, reclaim, || self.describe_shortage(instance.lease(), len)))
            .map_err(|error| parent.report_refusal(error, &refused))
    }

    fn describe_shortage(&self, lease: &Lease, len: usize) -> OutOfMemory {
        let state = self.state();
        let (reserved, live) = (state.space.store.reserved(), state.allocated.now());
        let no_lanes = Lanes::default();
        let lanes = state.open.as_ref().map_or(&no_lanes, |open| &open.lanes);
        let cached: u64 = (state.space.free.iter())
            .flat_map(|(range, _)| lanes.usable(lease.stream.id(), range.clone()))
            .map(|range| range.end - range.start)
            .sum();
        drop(state);
        let [live, cached, reserved] = [live, cached, reserved].map(|bytes| bytes as usize);
        self.parent.shortage(len, [live, cached, reserved - live - cached], reserved, Some(self.id))
    }
}

impl PrivateBlock {
    /// Notes that a stream of the block's own capture uses it from now on.
    pub(super) fn open_use(&self, stream: Option<&Stream>) {
        let mut uses = lock(&self.uses);
        match uses
            .iter_mut()
            .find(|it| it.stream.as_ref().map(Stream::id) == stream.map(Stream::id))
        {
            Some(known) => known.last = None,
            None => uses.push(Use { stream: stream.cloned(), last: None }),
        }
    }

    fn add_use(&self, stream: &Stream) {
        let mut uses = lock(&self.uses);
        if uses.iter().flat_map(|it| &it.stream).all(|known| known.id() != stream.id()) {
            uses.push(Use { stream: Some(stream.clone()), last: None });
        }
    }

    /// Notes that the work which the `chosen` streams have been given so far is their last on it,
    /// and returns them.
    pub fn close_uses(&self, chosen: impl Fn(&Stream) -> bool) -> Vec<Stream> {
        let mut state = self.arena.state();
        let Some(lanes) = self.born_in.and_then(|id| state.lanes_of(id)) else { return Vec::new() };
        let close = |Use { stream, last }: &mut Use| {
            let stream = stream.as_ref().filter(|stream| chosen(stream))?;
            last.get_or_insert_with(|| lanes.now(stream.id()));
            Some(stream.clone())
        };
        lock(&self.uses).iter_mut().filter_map(close).collect()
    }

    /// Makes `stream`, which is the block's own and no longer captured, follow earlier launches.
    pub(super) fn catch_up(&self, stream: &Stream) -> Result<()> {
        if !self.has_caught_up.load(Ordering::Acquire) {
            self.arena.order.catch_up(stream)?;
            self.has_caught_up.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// The work on its bytes that its stream may not follow.
    pub(super) fn not_yet_followed(&self) -> Vec<Moment> {
        if self.has_caught_up.load(Ordering::Acquire) {
            Vec::new()
        } else {
            self.arena.order.awaited()
        }
    }

    /// Gives the block back. The pool's later launches wait for the work on it.
    pub fn free(self, general: &General, lease: &Lease) {
        let is_eager =
            |stream: &Stream| self.born_in.is_none() || stream.capture_id() != Ok(self.born_in);
        let mut eager = general.past_uses.clone();
        for Lease { stream, shard, .. } in general.users.iter().map(Instance::lease).chain([lease])
        {
            match is_eager(stream) {
                true => eager.push(Moment::now(&shard.timeline)),
                // It may have joined the capture only after its use was declared.
                false if stream.id() != lease.stream.id() => self.add_use(stream),
                false => {}
            }
        }
        self.arena.order.await_once(&eager);

        let mut state = self.arena.state();
        let captured = self.born_in.and_then(|id| state.lanes_of(id)).map(|lanes| {
            let mut point = |Use { stream, last }: &Use| {
                let lane = stream.as_ref().map(Stream::id);
                (lane, last.or_else(|| Some(lanes.now(lane?))).unwrap_or_default())
            };
            lock(&self.uses).iter().map(&mut point).collect()
        });
        state.remove(self.ptr, &eager, captured);
        drop(state);
        self.arena.hand_back_if_unused();
    }
}
