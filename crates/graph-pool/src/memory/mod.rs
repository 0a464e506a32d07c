//! A graph pool's memory: its live blocks, its users, and what each of those needs to stay mapped.
//!
//! No buffer or user is dropped under the pool's lock.

mod block;
mod member;
mod release;
mod supply;

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use device_cache::DeviceCache;
use device_cache::graphs::internal::{BlockRequest, CallSite, Event, KeepAlive, Membership};
use gpu_sys::lock::{Mutex, MutexGuard, rank};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{CaptureId, DevicePtr, Stream, StreamId};
use rangemap::RangeSet;
use vramp_pages::{AliasUses, Attempt, PageTable, Supply};
use vramp_placement::ReclaimLevel;
use vramp_placement::policy::{Backing, Cutting, GraphSpace};

use crate::clocks::{CaptureClocks, CapturedWork};
use crate::internals::INTERNALS;
use crate::sequencer::LaunchSequencer;
pub(crate) use block::ArenaBlock;

pub(crate) type Place = vramp_placement::policy::Place<Arc<AliasUses>>;
/// Numbers a pool's users by rising age.
pub(crate) type UserId = u64;

/// What a graph pool's handle, graphs, buffers and pending releases share.
pub(crate) struct Arena {
    pub membership: Membership,
    pub sequencer: Arc<LaunchSequencer>,
    is_barring_launches: AtomicBool,
    state: Mutex<rank::GraphPool, State>,
    this: Weak<Self>,
}

pub(crate) struct State {
    pub table: PageTable,
    pub space: GraphSpace,
    pub live: BTreeMap<DevicePtr, Block>,
    allocated: u64,
    peak_allocated: u64,
    pub users: BTreeMap<UserId, ReservedRanges>,
    users_made: UserId,
    pub has_route: bool,
    pub open: Option<OpenCapture>,
    /// Work outside the graphs that may still use freed blocks.
    pub freed_work: Vec<SyncPoint>,
    /// Rises with each free and each deferred release. Only the latest of those knows all the work.
    release_number: u64,
    /// Whether the pool is on its parent's list for the next trim.
    is_untrimmed: bool,
}

#[derive(Clone)]
pub(crate) struct Block {
    pub len: usize,
    traced_len: usize,
    pub place: Place,
    pub stream: Stream,
    pub location: &'static Location<'static>,
    /// Set if the cache tracks.
    site: Option<Arc<CallSite>>,
    /// The graphs that had used its bytes for something else before it was placed.
    pub overlaps: Vec<UserId>,
    pub keep_alive: Weak<KeepAlive>,
}

/// The capture that is allocating.
pub(crate) struct OpenCapture {
    id: CaptureId,
    user: UserId,
    clocks: CaptureClocks,
}

/// Who begins and ends a capture, and launches its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    Pool,
    OtherCode,
}

/// The memory that a user may touch, which is therefore never released or unmapped.
#[derive(Default)]
pub(crate) struct ReservedRanges {
    /// Set if the user is a graph.
    launcher: Option<Launcher>,
    /// Whether it reserves the pool's other memory too, as a framework's pool does.
    keeps_all: bool,
    pub ranges: RangeSet<u64>,
    aliases: Vec<Arc<AliasUses>>,
}

/// One user of a pool: its handle, a capture with its graph, or a saved layout.
pub(crate) struct PoolRef {
    pub arena: Arc<Arena>,
    pub id: UserId,
}

/// Whose block is placed.
#[derive(Clone, Copy)]
pub(crate) enum For {
    /// This capture's, in bytes that its clocks allow the stream.
    Capture(CaptureId),
    /// This user's, in any free bytes. The caller orders all work on them. A loan to the cache gets no
    /// new segment of the pool's source.
    User { user: UserId, is_captured: bool, is_loan: bool },
    /// This user's, at this address.
    UserAt(UserId, DevicePtr),
}

/// Where an attempt looks for room.
#[derive(Clone, Copy)]
enum Effort {
    OnDevice(ReclaimLevel),
    /// On the host too.
    Spilling,
}

impl Arena {
    /// With no `segments`, it gets and cuts its memory as the cache's settings say.
    pub fn new(cache: &DeviceCache, segments: Option<(Supply, Cutting)>) -> Arc<Self> {
        let (parent, (supply, cutting)) = (INTERNALS.pool(cache), segments.unzip());
        let (membership, table) = parent.new_member(supply);
        let max_split_size = parent.max_split_size().filter(|_| !table.map().has_pages());
        let tight = Cutting::TightUpTo(max_split_size.map_or(u64::MAX, |size| size as u64));
        let state = State {
            table,
            space: GraphSpace::new(cutting.unwrap_or(tight)),
            live: BTreeMap::new(),
            allocated: 0,
            peak_allocated: 0,
            users: BTreeMap::new(),
            users_made: 0,
            has_route: false,
            open: None,
            freed_work: Vec::new(),
            release_number: 0,
            is_untrimmed: false,
        };
        let sequencer = LaunchSequencer::new(&membership);
        let arena = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            membership,
            sequencer,
            is_barring_launches: false.into(),
            state: Mutex::new(state),
        });
        arena.membership.enlist(arena.this.clone());
        arena
    }

    /// The holder of the guard may leave memory idle, so the parent's next trim visits the pool.
    pub fn state(&self) -> MutexGuard<'_, rank::GraphPool, State> {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.is_untrimmed, true) {
            self.membership.untrimmed().add(self.membership.id, self.this.clone());
        }
        state
    }

    pub fn emit(&self, event: Event<'_>) {
        self.membership.events.emit(event);
    }

    /// An error while its pages sleep. A pool of segments never does.
    pub fn check_awake(&self, state: &State) -> device_cache::Result<()> {
        if state.table.map().has_pages() { self.membership.parent.check_awake() } else { Ok(()) }
    }

    /// A user that reserves the blocks which are live now.
    pub fn add_user(self: &Arc<Self>, state: &mut State, launcher: Option<Launcher>) -> PoolRef {
        let mut reserved = ReservedRanges { launcher, ..ReservedRanges::default() };
        state.live.values().for_each(|block| reserved.add(&block.place));
        state.users_made += 1;
        state.users.insert(state.users_made, reserved);
        PoolRef { arena: self.clone(), id: state.users_made }
    }

    /// The user of a capture that now begins to allocate.
    pub fn open(self: &Arc<Self>, id: CaptureId, origin: StreamId, launcher: Launcher) -> PoolRef {
        let mut state = self.state();
        // By bare pointers, the graph may use any buffer that an earlier one has left.
        let (user, mut clocks) =
            (self.add_user(&mut state, Some(launcher)), CaptureClocks::default());
        clocks.now(origin);
        state.open = Some(OpenCapture { id, user: user.id, clocks });
        user
    }

    /// Places a block. It is also `None` if the capture has ended, or the pool sleeps.
    fn place(
        &self,
        state: &mut State,
        request: &BlockRequest<'_>,
        owner: For,
        effort: Effort,
    ) -> Attempt<Place> {
        if self.check_awake(state).is_err() {
            return Ok(None);
        }
        let (stream, no_clocks) = (request.stream.id(), CaptureClocks::default());
        let (user, clocks) = match (owner, &mut state.open) {
            (For::User { user, .. } | For::UserAt(user, _), _) => (user, &no_clocks),
            (For::Capture(id), Some(open)) if open.id == id => {
                open.clocks.now(stream);
                (open.user, &open.clocks)
            }
            (For::Capture(_), _) => return Ok(None),
        };
        let demand = state.peak_allocated.max(state.allocated + request.shape.size);
        let is_captured = !matches!(owner, For::User { is_captured: false, .. });
        let usable = |range| clocks.usable(stream, range);
        let State { space, table, .. } = state;
        let place = match effort {
            Effort::OnDevice(level) => {
                space.place(table, (request.shape, level), (demand, is_captured), usable)?
            }
            Effort::Spilling if table.map().has_pages() => {
                space.place_spilled(table, request.shape, usable)?
            }
            Effort::Spilling => None,
        };
        Ok(place.inspect(|place| self.admit(state, request, user, place)))
    }

    /// Makes a new block of a place that has been taken, which `user` reserves from now on.
    fn admit(&self, state: &mut State, request: &BlockRequest<'_>, user: UserId, place: &Place) {
        let block = Block {
            len: request.len,
            traced_len: request.traced_len,
            place: place.clone(),
            stream: request.stream.clone(),
            location: request.location,
            site: request.site.clone(),
            overlaps: state.graphs_over(place).collect(),
            keep_alive: Weak::new(),
        };
        self.insert(state, block);
        state.users.entry(user).and_modify(|reserved| reserved.add(place));
    }

    /// Counts a block whose place has been taken.
    pub fn insert(&self, state: &mut State, block: Block) {
        let Block { len, traced_len, ref site, .. } = block;
        let (key, size, stream) = (block.place.ptr, block.place.size(), block.stream.id());
        state.allocated += size;
        state.peak_allocated = state.peak_allocated.max(state.allocated);
        self.emit(Event::Allocated { key, len, traced_len, size, stream, site: site.as_ref() });
        state.live.insert(key, block);
    }

    /// Frees a block after `eager` work, and after `captured` work of the open capture. If that is
    /// not known, any stream of the capture may have used it.
    fn remove(
        &self,
        state: &mut State,
        ptr: DevicePtr,
        eager: &[SyncPoint],
        captured: Option<Vec<CapturedWork>>,
    ) {
        let Some(Block { place, len, .. }) = state.live.remove(&ptr) else { return };
        self.emit(Event::Freed { key: ptr, len, size: place.size() });
        state.release_number += 1;
        state.allocated -= place.size();
        state.space.put_back(&place);
        if let Some(OpenCapture { clocks, .. }) = &mut state.open {
            let after = captured.unwrap_or_else(|| clocks.all_now());
            place.pieces.iter().for_each(|piece| clocks.note_free(piece.clone(), after.clone()));
        }
        eager.iter().for_each(|point| point.merge_into(&mut state.freed_work));
        if let Some(alias) = &place.alias {
            alias.record(eager.iter().cloned());
        }
    }
}

impl State {
    pub fn clocks_of(&mut self, capture: CaptureId) -> Option<&mut CaptureClocks> {
        self.open.as_mut().filter(|open| open.id == capture).map(|open| &mut open.clocks)
    }

    /// Makes `user` reserve all the pool's memory, and the aliases of the blocks that are live.
    pub fn reserve_all(&mut self, user: UserId) {
        let reserved = self.users.entry(user).or_default();
        reserved.keeps_all = true;
        self.live.values().for_each(|block| reserved.add(&block.place));
    }

    /// The graphs that may touch any of these bytes.
    pub fn graphs_over(&self, place: &Place) -> impl Iterator<Item = UserId> {
        let graphs = self.users.iter().filter(|(_, reserved)| reserved.launcher.is_some());
        graphs.filter(|(_, reserved)| reserved.overlaps(place)).map(|(&id, _)| id)
    }
}

impl ReservedRanges {
    pub fn overlaps(&self, place: &Place) -> bool {
        place.pieces.iter().any(|piece| self.ranges.overlaps(piece))
    }

    fn add(&mut self, place: &Place) {
        self.ranges.extend(place.pieces.iter().cloned());
        if let Some(alias) = &place.alias
            && !self.aliases.iter().any(|known| Arc::ptr_eq(known, alias))
        {
            self.aliases.push(alias.clone());
        }
    }
}

impl Drop for PoolRef {
    fn drop(&mut self) {
        if self.arena.membership.parent.device.origin().is_forked() {
            return std::mem::forget(self.arena.clone());
        }
        self.arena.state().users.remove(&self.id);
        self.arena.release_if_unused();
    }
}
