//! A graph pool's side of one buffer: allocating it, its uses in a capture, and its free.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use device_cache::graphs::PoolId;
use device_cache::graphs::internal::{BlockRequest, KeepAlive, LaunchWatch, PoolBlock, PoolBuffer};
use device_cache::{CaptureError, Result};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{SyncPoint, Timeline};
use gpu_sys::{CaptureId, DevicePtr, Stream};
use vramp_placement::ReclaimLevel;

use super::{Arena, Effort, For};

pub(crate) struct ArenaBlock {
    pub arena: Arc<Arena>,
    ptr: DevicePtr,
    born_in: Option<CaptureId>,
    /// The streams of that capture that use it, its own first.
    uses: Mutex<rank::BlockUses, Vec<Use>>,
    /// Whether its stream follows the pool's launches from before it was placed.
    has_caught_up: AtomicBool,
    _watch: Arc<dyn LaunchWatch>,
}

struct Use {
    /// `None` for one that cannot be named later.
    stream: Option<Stream>,
    /// The stamp of its last work on the block, once that is declared.
    last: Option<u64>,
}

impl Arena {
    /// Places a block, and makes room for it if need be.
    ///
    /// # Safety
    /// For a user, the caller must order all work on the block after that on the pool's freed blocks.
    pub unsafe fn alloc(
        self: &Arc<Self>,
        request: &BlockRequest<'_>,
        owner: For,
    ) -> Result<PoolBuffer> {
        let born_in = if let For::Capture(id) = owner { Some(id) } else { None };
        let at_hand = match owner {
            For::UserAt(user, ptr) => Some(self.place_at(request, user, ptr)?),
            _ => self.place_or_fetch(request, owner, ReclaimLevel::Usual)?,
        };
        let place = match at_hand {
            Some(place) => place,
            None if born_in.is_some_and(|id| self.state().clocks_of(id).is_none()) => {
                return Err(CaptureError::NotCapturing.into());
            }
            None => {
                self.check_awake(&self.state())?;
                let attempt = || self.place_or_fetch(request, owner, ReclaimLevel::Thorough);
                let is_loan = matches!(owner, For::User { is_loan: true, .. });
                let spill = || match is_loan {
                    true => Ok(None),
                    false => self.place(&mut self.state(), request, owner, Effort::Spilling),
                };
                // A sleep may have begun meanwhile, and is then the real cause.
                let placed = self.membership.parent.handle_oom_of(&**self, request, attempt, spill);
                placed.or_else(|error| self.check_awake(&self.state()).and(Err(error)))?
            }
        };
        let watch = self.sequencer.new_watch();
        // SAFETY: it was just placed. A capture's clocks have ordered it, and else the caller does.
        Ok(unsafe { self.buffer_at((place.ptr, request.len), request.stream, born_in, watch) })
    }

    /// # Safety
    /// The block at `ptr` must be live, and have no buffer. Unless it is `born_in` a capture, `stream`
    /// must follow all earlier work on its bytes.
    pub unsafe fn buffer_at(
        self: &Arc<Self>,
        (ptr, len): (DevicePtr, usize),
        stream: &Stream,
        born_in: Option<CaptureId>,
        watch: Arc<dyn LaunchWatch>,
    ) -> PoolBuffer {
        let keep_alive = KeepAlive::in_pool(stream, &watch, born_in);
        self.state().live.entry(ptr).and_modify(|it| it.keep_alive = Arc::downgrade(&keep_alive));
        let block = ArenaBlock {
            arena: self.clone(),
            ptr,
            born_in,
            uses: Mutex::new(vec![Use { stream: Some(stream.clone()), last: None }]),
            has_caught_up: AtomicBool::new(born_in.is_none()),
            _watch: watch,
        };
        // SAFETY: a live block's pages stay mapped, and `catch_up` orders one from a capture.
        unsafe { PoolBuffer::new(ptr, len, keep_alive, Box::new(block)) }
    }
}

impl PoolBlock for ArenaBlock {
    fn pool(&self) -> PoolId {
        self.arena.membership.id
    }

    fn born_in(&self) -> Option<CaptureId> {
        self.born_in
    }

    fn open_use(&self, stream: Option<&Stream>) {
        let (mut uses, id) = (self.uses.lock(), stream.map(Stream::id));
        match uses.iter_mut().find(|it| it.stream.as_ref().map(Stream::id) == id) {
            Some(known) => known.last = None,
            None => uses.push(Use { stream: stream.cloned(), last: None }),
        }
    }

    fn close_uses(&self, chosen: &dyn Fn(&Stream) -> bool) -> Vec<Stream> {
        let mut state = self.arena.state();
        let Some(clocks) = self.born_in.and_then(|id| state.clocks_of(id)) else {
            return Vec::new();
        };
        let close = |Use { stream, last }: &mut Use| {
            let stream = stream.as_ref().filter(|stream| chosen(stream))?;
            last.get_or_insert_with(|| clocks.now(stream.id()));
            Some(stream.clone())
        };
        self.uses.lock().iter_mut().filter_map(close).collect()
    }

    fn catch_up(&self, stream: &Stream) -> Result<()> {
        if !self.has_caught_up.load(Ordering::Acquire) {
            self.arena.sequencer.catch_up(stream)?;
            self.has_caught_up.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn not_yet_followed(&self) -> Vec<SyncPoint> {
        match self.has_caught_up.load(Ordering::Acquire) {
            true => Vec::new(),
            false => self.arena.sequencer.awaited(),
        }
    }

    /// The pool's later launches wait for the work on it.
    fn free(mut self: Box<Self>, users: &[(&Stream, &Arc<Timeline>)], past_uses: &[SyncPoint]) {
        let (mut eager, uses) = (past_uses.to_vec(), self.uses.get_mut());
        for &(stream, timeline) in users {
            if self.born_in.is_none() || stream.capture_id() != Ok(self.born_in) {
                eager.push(SyncPoint::now(timeline));
            } else if uses.iter().flat_map(|it| &it.stream).all(|it| it.id() != stream.id()) {
                // It has joined the capture only after its use was declared.
                uses.push(Use { stream: Some(stream.clone()), last: None });
            }
        }
        self.arena.sequencer.await_once(&eager);
        let mut state = self.arena.state();
        let captured = self.born_in.and_then(|id| state.clocks_of(id)).map(|clocks| {
            let work_of = |Use { stream, last }: &Use| {
                let stream = stream.as_ref().map(Stream::id);
                (stream, last.or_else(|| Some(clocks.now(stream?))).unwrap_or_default())
            };
            uses.iter().map(work_of).collect()
        });
        self.arena.remove(&mut state, self.ptr, &eager, captured);
        drop(state);
        self.arena.release_if_unused();
    }
}
