//! The memory that a framework's pool has for one stream.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Weak};

use device_cache::graphs::PoolId;
use device_cache::graphs::internal::{Event, FixedRange};
use device_cache::{Buffer, Instance, Result};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{CaptureId, RawStream, StreamId};

use super::Ask;
use super::homes::Kind;
use crate::memory::{For, ReservedRanges};
use crate::pool::GraphPool;

#[derive(Clone)]
pub(super) struct Subpool {
    pub owner: Owner,
    pub memory: GraphPool,
    history: Arc<History>,
}

/// The stream that a subpool serves.
#[derive(Clone)]
pub(super) struct Owner {
    pub raw: RawStream,
    pub identity: Identity,
    /// The memory that it asks for. It has a subpool for each kind.
    pub kind: Kind,
}

/// Why a pool serves a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The request is routed to it.
    Own,
    /// The cache has refused it.
    Lender,
}

#[derive(Clone)]
pub(super) enum Identity {
    /// The subpool keeps it registered.
    Registered(Instance),
    /// With what lives until the stream is found to have been destroyed.
    Unregistered(StreamId, Weak<Instance>),
    /// It cannot be tagged, but outlives the announced capture that began on it.
    Origin,
    /// It cannot be told from other streams, and so gets a new subpool each time.
    Unknown,
}

#[derive(Default)]
struct History {
    last_capture: Mutex<rank::Leaf, Option<CaptureId>>,
    /// Whether it has served an allocation outside a capture.
    has_eager_work: AtomicBool,
    /// Whether it had a live block during a capture, which the graph may therefore name.
    is_named_by_graph: AtomicBool,
    /// Whether the trace has begun a capture for it.
    is_traced: AtomicBool,
}

impl Owner {
    pub fn is(&self, other: &Self) -> bool {
        let is_same_stream = match (&self.identity, &other.identity) {
            (Identity::Origin, Identity::Origin) => self.raw == other.raw,
            _ => self.id().is_some() && self.id() == other.id(),
        };
        is_same_stream && self.kind == other.kind
    }

    /// Whether its stream has been destroyed, and `other` has the handle now.
    pub fn has_lost_handle_to(&self, other: &Self) -> bool {
        self.is_destroyed() && self.raw == other.raw && self.kind == other.kind
    }

    /// Whether its stream has been found to be destroyed.
    pub fn is_destroyed(&self) -> bool {
        matches!(&self.identity, Identity::Unregistered(_, it) if it.strong_count() == 0)
    }

    pub fn is_unregistered(&self) -> bool {
        matches!(self.identity, Identity::Unregistered(..))
    }

    pub fn id(&self) -> Option<StreamId> {
        match &self.identity {
            Identity::Registered(instance) => Some(instance.stream().id()),
            Identity::Unregistered(id, _) => Some(*id),
            Identity::Origin | Identity::Unknown => None,
        }
    }
}

impl Subpool {
    pub fn new(owner: Owner, memory: GraphPool) -> Self {
        Self { owner, memory, history: Arc::default() }
    }

    pub fn id(&self) -> PoolId {
        self.memory.arena().membership.id
    }

    /// Allocates any free bytes, in a capture or outside one. Their address stays mapped until
    /// [`end_reservation`](Self::end_reservation).
    ///
    /// # Safety
    /// The caller orders all work on the buffer after all work on the subpool's freed buffers.
    pub unsafe fn alloc(
        &self,
        default: &Instance,
        (ask, role): (Ask<'_>, Role),
        capture: Option<CaptureId>,
    ) -> Result<Buffer> {
        if capture.is_some() {
            *self.history.last_capture.lock() = capture;
        }
        self.history.has_eager_work.fetch_or(capture.is_none(), Relaxed);
        self.history.is_named_by_graph.fetch_or(capture.is_some(), Relaxed);
        let instance = self.instance(default);
        let request = instance.request(ask.len, ask.traced_len)?;
        let (user, is_loan) = (self.memory.0.user.id, role == Role::Lender);
        let anywhere = For::User { user, is_captured: capture.is_some(), is_loan };
        let owner = ask.at.map_or(anywhere, |ptr| For::UserAt(user, ptr));
        // SAFETY: passed on to the caller.
        let placed = unsafe { self.memory.arena().alloc(&request, owner) }?;
        Ok(instance.adopt_block(placed, Some(&request)))
    }

    /// Says whether there was room. Such addresses are chosen because a saved graph names them.
    pub fn add_fixed(&self, fixed: &FixedRange) -> Result<bool> {
        self.mark_named_by_graph();
        self.memory.arena().add_fixed(fixed)
    }

    /// Programs find its idle memory in snapshots and use it, so none is released while it serves.
    pub fn begin_reservation(&self) {
        self.memory.arena().state().reserve_all(self.memory.0.user.id);
    }

    /// Lets a trim or a shortage release the idle memory, after `work`.
    pub fn end_reservation(&self, work: SyncPoint) {
        let state = &mut *self.memory.arena().state();
        state.users.insert(self.memory.0.user.id, ReservedRanges::default());
        work.merge_into(&mut state.freed_work);
    }

    /// Notes that a capture is open, which may name any live block.
    pub fn note_capture(&self) {
        self.history.is_named_by_graph.fetch_or(self.has_live_blocks(), Relaxed);
    }

    pub fn has_live_blocks(&self) -> bool {
        self.memory.stats().live_buffers > 0
    }

    pub fn idle_bytes(&self) -> u64 {
        let stats = self.memory.stats();
        stats.reserved_bytes.saturating_sub(stats.allocated_bytes) as u64
    }

    /// Whether there is another clone of it: that of a saved layout, or of a request that is under way.
    pub fn is_held_elsewhere(&self) -> bool {
        let is_held = Arc::strong_count(&self.history) > 1;
        // Makes visible what other threads did before they dropped theirs.
        fence(Acquire);
        is_held
    }

    pub fn mark_named_by_graph(&self) {
        self.history.is_named_by_graph.store(true, Relaxed);
    }

    pub fn is_named_by_graph(&self) -> bool {
        self.history.is_named_by_graph.load(Relaxed)
    }

    /// Whether only other graphs of its pool use its memory, which never run beside that of `capture`.
    pub fn is_free_for(&self, capture: CaptureId) -> bool {
        !self.history.has_eager_work.load(Relaxed)
            && *self.history.last_capture.lock() != Some(capture)
    }

    /// Writes to the trace that a capture begins or ends to allocate from it, if that is news.
    pub fn trace_capture(&self, default: &Instance, is_open: bool) {
        if self.history.is_traced.swap(is_open, Relaxed) != is_open {
            let event = if is_open { Event::CaptureBegan } else { Event::CaptureEnded };
            self.memory.arena().emit(event(self.instance(default).stream().id()));
        }
    }

    /// The instance to allocate through. An unregistered stream's buffers must not keep its own.
    fn instance<'a>(&'a self, default: &'a Instance) -> &'a Instance {
        match &self.owner.identity {
            Identity::Registered(instance) => instance,
            _ => default,
        }
    }
}
