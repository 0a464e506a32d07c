//! Sending the allocations of a Rust program's captures to their pools.

use std::sync::{Arc, OnceLock, Weak};

use device_cache::Result;
use device_cache::graphs::internal::{
    BlockRequest, CaptureRouter, CaptureSession, DeviceCaptures, GraphRef, LaunchWatch, PoolBuffer,
};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{Attachment, CaptureId, OpenCapture, Stream, StreamId};

use crate::memory::{Arena, For, Launcher, PoolRef};
use crate::routes::{Routes, Serves, route_of};

/// One device's routes. The cache asks it on each allocation while a capture is open.
#[derive(Default)]
pub(crate) struct Router(pub Routes<Target>);

pub(crate) struct Target {
    pub arena: Arc<Arena>,
    origin: StreamId,
    launcher: Launcher,
    /// The session of the route's latest capture. `None` once the route is closed.
    session: Mutex<rank::Route, Option<Latest>>,
}

type Latest = (Option<CaptureId>, Weak<Session>);

/// One capture's use of a pool, and the buffers that its graph keeps. The graph owns it.
struct Session {
    capture: CaptureId,
    launcher: Launcher,
    /// Set once the graph has it, since a failure to attach it would leak the pool.
    user: OnceLock<PoolRef>,
    kept: Mutex<rank::Leaf, Vec<Arc<GraphRef>>>,
}

impl Router {
    pub fn of(captures: &DeviceCaptures) -> &Self {
        captures.router().expect("only this crate sets a router")
    }
}

impl CaptureRouter for Router {
    fn session_of(&self, capture: &OpenCapture) -> Result<Option<Arc<dyn CaptureSession>>> {
        let open = self.0.all();
        let route = route_of(&open, (capture.stream(), capture.id()), Serves::Many)?;
        Ok(route.map_or(Ok(None), |route| route.target.session_of(capture))?.map(|it| it as _))
    }

    fn routed_streams(&self) -> Vec<StreamId> {
        self.0.all().iter().map(|route| route.target.origin).collect()
    }
}

impl Target {
    pub fn new(arena: &Arc<Arena>, origin: StreamId, launcher: Launcher) -> Self {
        Self {
            arena: arena.clone(),
            origin,
            launcher,
            session: Mutex::new(Some((None, Weak::new()))),
        }
    }

    /// No session begins after this.
    pub fn close(&self) {
        self.session.lock().take();
    }

    fn session_of(&self, capture: &OpenCapture) -> Result<Option<Arc<Session>>> {
        let (mut latest, id) = (self.session.lock(), capture.id());
        let Some((known, weak)) = &mut *latest else { return Ok(None) };
        if *known == Some(id) {
            return Ok(weak.upgrade());
        }
        let session = Arc::new(Session {
            capture: id,
            launcher: self.launcher,
            user: OnceLock::new(),
            kept: Mutex::default(),
        });
        capture.attach(session.clone())?;
        session.user.get_or_init(|| self.arena.open(id, self.origin, self.launcher));
        (*known, *weak) = (Some(id), Arc::downgrade(&session));
        Ok(Some(session))
    }
}

impl Session {
    fn arena(&self) -> &Arc<Arena> {
        &self.user.get().expect("a session is found only once it is open").arena
    }
}

impl CaptureSession for Session {
    fn alloc(&self, request: &BlockRequest<'_>) -> Result<PoolBuffer> {
        // SAFETY: it is for a capture.
        unsafe { self.arena().alloc(request, For::Capture(self.capture)) }
    }

    fn wait(&self, later: &Stream, earlier: &Stream) -> Result<()> {
        // Locked meanwhile: what another thread frees after the wait must not seem to precede it.
        let mut state = self.arena().state();
        later.wait_stream(earlier)?;
        if let Some(clocks) = state.clocks_of(self.capture) {
            clocks.note_wait(later.id(), earlier.id());
        }
        Ok(())
    }

    fn new_watch(&self) -> Arc<dyn LaunchWatch> {
        self.arena().sequencer.new_watch()
    }

    fn sees_launches(&self) -> bool {
        self.launcher == Launcher::Pool
    }

    fn keep(&self, buffer: Arc<GraphRef>) {
        self.kept.lock().push(buffer);
    }
}

impl Attachment for Session {
    fn watches_launches(&self) -> bool {
        false
    }
}
