//! Which capture allocates from which private pool.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use gpu_sys::{Attachment, CaptureId, CaptureNotice, Device, OpenCapture, Stream, StreamId};

use super::arena::User;
use super::tie::Hold;
use super::turns::Turns;
use super::{Arena, PrivatePool};
use crate::lock::lock;
use crate::record::Event;
use crate::{Buffer, CaptureError, ErrorKind, Instance, Result};

thread_local!(static IS_PERSISTENT: Cell<bool> = const { Cell::new(false) });

/// Runs `body`, in which this thread's allocations during a capture are *persistent*.
///
/// Such a buffer comes from the cache and not from the graph's pool, so no graph's scratch aliases
/// it. The graph keeps it alive. Outside a capture this changes nothing.
pub fn persistent<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_PERSISTENT.set(self.0);
        }
    }
    let _restore = Restore(IS_PERSISTENT.replace(true));
    body()
}

pub(super) fn is_persistent() -> bool {
    IS_PERSISTENT.get()
}

/// What all caches of one device share, since a capture may allocate from any of them.
pub(crate) struct DeviceGraphs {
    device: Device,
    routes: Mutex<Vec<Entry>>,
    pub turns: Turns,
}

struct Entry {
    origin: Stream,
    arena: Arc<Arena>,
    /// The capture on `origin`, once something has asked for it.
    bound: Option<(CaptureId, Weak<Session>)>,
}

/// One capture's use of a pool, and the buffers that its graph keeps. The graph owns it.
pub(super) struct Session {
    /// Set once the graph has it, since a failure to attach it would leak the pool.
    user: OnceLock<User>,
    pub holds: Mutex<Vec<Arc<Hold>>>,
}

impl Attachment for Session {
    fn watches_launches(&self) -> bool {
        false
    }
}

/// While it lives, a capture that begins on its stream allocates from its pool, on every stream
/// that joins. It also [announces](Stream::announce_capture) that capture.
#[must_use = "the route closes when it is dropped"]
pub struct Route {
    pool: PrivatePool,
    origin: Instance,
    _notice: CaptureNotice,
}

impl DeviceGraphs {
    pub fn of(device: &Device) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<DeviceGraphs>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|graphs| graphs.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|graphs| &graphs.device == device);
        known.unwrap_or_else(|| {
            let (routes, turns) = Default::default();
            let new = Arc::new(Self { device: device.clone(), routes, turns });
            all.push(Arc::downgrade(&new));
            new
        })
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// The streams on which a capture is open, or about to be.
    pub fn routed_streams(&self) -> Vec<StreamId> {
        lock(&self.routes).iter().map(|entry| entry.origin.id()).collect()
    }

    /// The capture's session, if it has a route.
    pub(super) fn session_of(&self, capture: &OpenCapture) -> Result<Option<Arc<Session>>> {
        let (mut routes, id) = (lock(&self.routes), capture.id());
        let mut bound = routes.iter().filter_map(|entry| entry.bound.as_ref());
        if let Some((_, session)) = bound.find(|(known, _)| *known == id) {
            return Ok(session.upgrade());
        }
        // Other code may be ending another stream's capture, so those are asked last.
        let mut entries: Vec<_> = routes.iter_mut().collect();
        entries.sort_by_key(|entry| entry.origin.id() != capture.stream().id());
        for entry in entries {
            match entry.origin.capture_id() {
                Ok(found) if found == Some(id) => {}
                Err(error) if error.kind() != gpu_sys::ErrorKind::CaptureBroken => {
                    return Err(error.into());
                }
                _ => continue,
            }
            let session = Arc::new(Session { user: OnceLock::new(), holds: Mutex::default() });
            capture.attach(session.clone())?;
            session.user.get_or_init(|| entry.arena.open(id, entry.origin.id()));
            entry.bound = Some((id, Arc::downgrade(&session)));
            return Ok(Some(session));
        }
        Ok(None)
    }

    /// Makes `later` wait for `earlier`, which belongs to `capture`, and tells the capture's pool.
    pub fn wait_in(&self, capture: &OpenCapture, later: &Stream, earlier: &Stream) -> Result<()> {
        let session = self.session_of(capture)?;
        // Locked meanwhile: what another thread frees after the wait must not seem to precede it.
        let mut state = session.as_ref().map(|session| session.arena().state());
        later.wait_stream(earlier)?;
        if let Some(lanes) = state.as_mut().and_then(|state| state.lanes_of(capture.id())) {
            lanes.note_wait(later.id(), earlier.id());
        }
        Ok(())
    }
}

impl Session {
    pub fn arena(&self) -> &Arc<Arena> {
        &self.user.get().expect("a session is found only once it is open").arena
    }
}

impl PrivatePool {
    /// Opens a route for a capture that is about to begin on the stream of `origin`.
    ///
    /// A pool serves one capture at a time, and a stream has one route.
    #[doc(hidden)]
    pub fn open_route(
        &self,
        origin: &Instance,
        announce: fn(&Stream) -> gpu_sys::Result<CaptureNotice>,
    ) -> Result<Route> {
        let (arena, stream) = (self.arena(), origin.stream());
        let family = &arena.parent.family;
        origin.lease().check_not_forked()?;
        if stream.device() != &arena.parent.device {
            return Err(ErrorKind::WrongDevice.into());
        }
        stream.device().poll_deferred();
        stream.refuse_capture()?;
        family.mark_freed_memory();
        let _ = origin.timeline().mark_now();
        let notice = announce(stream)?;

        let (_turn, mut routes) = (family.graphs.turns.shared(), lock(&family.graphs.routes));
        if routes.iter().any(|entry| entry.origin.id() == stream.id()) {
            return Err(CaptureError::Capturing.into());
        }
        if std::mem::replace(&mut arena.state().has_route, true) {
            return Err(CaptureError::PoolBusy.into());
        }
        arena.note(|pool| Event::Begin { stream: stream.id(), pool });
        routes.push(Entry { origin: stream.clone(), arena: arena.clone(), bound: None });
        Ok(Route { pool: self.clone(), origin: origin.clone(), _notice: notice })
    }
}

impl Route {
    /// The capture on its stream, whose graph is a user of the pool from now on.
    pub fn capture(&self) -> Result<OpenCapture> {
        let capture = self.origin.stream().capture()?.ok_or(CaptureError::NotCapturing)?;
        self.graphs().session_of(&capture).map(|_| capture)
    }

    /// Makes the graph keep a buffer that it uses by its bare pointer, and orders the pool's
    /// launches with the buffer's streams.
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        buffer.use_in(&self.capture()?, self.origin.stream(), Some(self.origin.stream()))
    }

    /// Ends the capture at a time when no thread is queueing a buffer's work. The graph then keeps
    /// all buffers whose work has fallen into it.
    pub fn end(&self, capture: gpu_sys::Capture) -> Result<gpu_sys::Graph> {
        let is_forked = self.origin.lease().origin.is_forked();
        Ok(capture.end_holding((!is_forked).then(|| self.graphs().turns.exclusive()))?)
    }

    fn graphs(&self) -> &DeviceGraphs {
        &self.pool.arena().parent.family.graphs
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        if self.origin.lease().origin.is_forked() {
            return;
        }
        let arena = self.pool.arena();
        arena.note(|pool| Event::Finish { stream: self.origin.stream().id(), pool });
        lock(&self.graphs().routes).retain(|entry| !Arc::ptr_eq(&entry.arena, arena));
        let mut streams: Vec<_> = {
            let mut state = arena.state();
            (state.has_route, state.open) = (false, None);
            state.live.values().map(|block| block.stream.clone()).collect()
        };
        streams.sort_by_key(Stream::id);
        streams.dedup_by_key(|stream| stream.id());
        // Under capture they could not wait for earlier launches, whose scratch the new buffers may
        // be. After a failure, each buffer's first safe use tries again.
        for stream in &streams {
            if let Err(error) = arena.order.catch_up_in_turn(stream) {
                tracing::debug!(%error, "a stream does not follow its graph pool's earlier launches");
            }
        }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Route").field(&self.origin).field(&self.pool).finish()
    }
}
