//! The time for which a stream's captures allocate from a pool.

use std::fmt;
use std::sync::Arc;

use device_cache::graphs::internal::{CaptureRouter, DeviceCaptures, Event};
use device_cache::{Buffer, CaptureError, ErrorKind, Instance, Result, View};
use gpu_sys::{CaptureNotice, OpenCapture, Stream};

use crate::internals::INTERNALS;
use crate::memory::Launcher;
use crate::pool::GraphPool;
use crate::routes::OpenRoute;
use crate::session::{Router, Target};

/// While it lives, a capture that begins on its stream allocates from its pool, on every stream
/// that joins. It also [announces](Stream::announce_capture) that capture.
pub(crate) struct Route {
    pool: GraphPool,
    origin: Instance,
    open: Arc<OpenRoute<Target>>,
    _notice: CaptureNotice,
}

impl Route {
    /// For a capture that is about to begin. A pool serves one at a time, and a stream has one route.
    pub fn open(pool: &GraphPool, origin: &Instance, launcher: Launcher) -> Result<Self> {
        let (arena, stream) = (pool.arena(), origin.stream());
        let captures = &arena.sequencer.captures;
        origin.check_not_forked()?;
        if *stream.device() != captures.device {
            return Err(ErrorKind::WrongDevice.into());
        }
        stream.device().poll_deferred();
        stream.refuse_capture()?;
        if matches!(launcher, Launcher::Pool) {
            stream.check_capturable()?;
        }
        arena.membership.parent.group.mark_freed_memory();
        let _ = INTERNALS.timeline(origin).mark_now();
        let notice = match launcher {
            Launcher::Pool => stream.announce_own_capture(),
            Launcher::OtherCode => stream.announce_capture(),
        }?;

        let _submitting = captures.submit_lock.shared();
        if captures.routed_streams().contains(&stream.id()) {
            return Err(CaptureError::Capturing.into());
        }
        if std::mem::replace(&mut arena.state().has_route, true) {
            return Err(CaptureError::PoolBusy.into());
        }
        let clashes = |other: &OpenRoute<_>| other.origin_id() == Some(stream.id());
        let target = Target::new(arena, stream.id(), launcher);
        let Ok(open) = Router::of(captures).0.open(target, Some(stream.clone()), clashes) else {
            // Another thread has just opened one.
            arena.state().has_route = false;
            return Err(CaptureError::Capturing.into());
        };
        arena.emit(Event::CaptureBegan(stream.id()));
        Ok(Self { pool: pool.clone(), origin: origin.clone(), open, _notice: notice })
    }

    /// The capture on its stream, whose graph is a user of the pool from now on.
    pub fn capture(&self) -> Result<OpenCapture> {
        let capture = self.origin.stream().capture()?.ok_or(CaptureError::NotCapturing)?;
        Router::of(self.captures()).session_of(&capture).map(|_| capture)
    }

    /// Makes the graph keep a buffer that it uses by its bare pointer, and orders the pool's
    /// launches with the buffer's streams.
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        buffer.use_in(&self.capture()?, Some(self.origin.stream()))
    }

    /// The same for elements of a typed buffer.
    pub fn keep_typed<T>(&self, view: View<'_, T>) -> Result<()> {
        self.capture().and_then(|_| view.keep_in_capture_of(&self.origin))
    }

    /// Ends the capture at a time when no thread is queueing a buffer's work. The graph then keeps
    /// all buffers whose work has fallen into it.
    pub fn end(&self, capture: gpu_sys::Capture) -> Result<gpu_sys::Graph> {
        let lock = self.origin.check_not_forked().ok().map(|()| &self.captures().submit_lock);
        Ok(capture.end_holding(lock.map(|lock| lock.exclusive()))?)
    }

    fn captures(&self) -> &DeviceCaptures {
        &self.pool.arena().sequencer.captures
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        if self.origin.check_not_forked().is_err() {
            return;
        }
        let arena = self.pool.arena();
        arena.emit(Event::CaptureEnded(self.origin.stream().id()));
        self.open.target.close();
        Router::of(self.captures()).0.close(|target| Arc::ptr_eq(&target.arena, arena));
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
            if let Err(error) = arena.sequencer.catch_up_exclusively(stream) {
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
