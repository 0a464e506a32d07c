//! The memory that a pool has for one stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use device_cache::Instance;
use device_cache::graphs::PrivatePool;
use gpu_sys::{CaptureId, RawStream, StreamId};

use crate::lock;

#[derive(Clone)]
pub(crate) struct Part {
    pub owner: Owner,
    pub id: device_cache::graphs::PoolId,
    pub memory: PrivatePool,
    history: Arc<History>,
}

/// The stream that a part serves.
#[derive(Clone)]
pub(crate) struct Owner {
    pub raw: RawStream,
    pub identity: Identity,
}

#[derive(Clone)]
pub(crate) enum Identity {
    /// The part keeps it registered.
    Registered(Instance),
    /// With what lives until the stream is found to have been destroyed.
    Unregistered(StreamId, Weak<Instance>),
    /// It cannot be tagged, but outlives the announced capture that began on it.
    Origin,
    /// It cannot be told from other streams, and so gets a new part each time.
    Unknown,
}

#[derive(Default)]
struct History {
    last_capture: Mutex<Option<CaptureId>>,
    /// Whether it has served an allocation outside a capture.
    has_eager_work: AtomicBool,
    /// Whether it had a live block during a capture, which the graph may therefore name.
    is_named_by_graph: AtomicBool,
    /// Whether the trace has begun a capture for it.
    is_traced: AtomicBool,
}

impl Owner {
    pub fn is(&self, other: &Self) -> bool {
        match (&self.identity, &other.identity) {
            (Identity::Origin, Identity::Origin) => self.raw == other.raw,
            _ => self.id().is_some() && self.id() == other.id(),
        }
    }

    /// Whether its stream has been destroyed, and `other` has the handle now.
    pub fn has_lost_handle_to(&self, other: &Self) -> bool {
        let is_destroyed =
            matches!(&self.identity, Identity::Unregistered(_, it) if it.strong_count() == 0);
        is_destroyed && self.raw == other.raw
    }

    pub fn id(&self) -> Option<StreamId> {
        match &self.identity {
            Identity::Registered(instance) => Some(instance.stream().id()),
            Identity::Unregistered(id, _) => Some(*id),
            Identity::Origin | Identity::Unknown => None,
        }
    }
}

impl Part {
    pub fn new(owner: Owner, memory: PrivatePool) -> Self {
        Self { owner, id: memory.stats().id, memory, history: Arc::default() }
    }

    /// The instance to allocate through. An unregistered stream's buffers must not keep its own.
    pub fn instance<'a>(&'a self, default: &'a Instance) -> &'a Instance {
        match &self.owner.identity {
            Identity::Registered(instance) => instance,
            _ => default,
        }
    }

    pub fn note_allocation(&self, capture: Option<CaptureId>) {
        if capture.is_some() {
            *lock(&self.history.last_capture) = capture;
        }
        self.history.has_eager_work.fetch_or(capture.is_none(), Relaxed);
        self.history.is_named_by_graph.fetch_or(capture.is_some(), Relaxed);
    }

    /// Notes that a capture is open, which may name any live block.
    pub fn note_capture(&self) {
        self.history.is_named_by_graph.fetch_or(self.memory.stats().live_buffers > 0, Relaxed);
    }

    pub fn is_named_by_graph(&self) -> bool {
        self.history.is_named_by_graph.load(Relaxed)
    }

    /// Whether only other graphs of its pool use its memory, which never run beside that of `capture`.
    pub fn is_free_for(&self, capture: CaptureId) -> bool {
        !self.history.has_eager_work.load(Relaxed)
            && *lock(&self.history.last_capture) != Some(capture)
    }

    pub fn trace_capture(&self, default: &Instance, is_open: bool) {
        if self.history.is_traced.swap(is_open, Relaxed) != is_open {
            self.memory.trace_capture(self.instance(default).stream(), is_open);
        }
    }
}
