//! What keeps a buffer alive after its owner's drop, and which launches must know of its streams.

use std::sync::{Arc, Mutex, Weak};

use gpu_sys::{Attachment, CaptureId, OpenCapture, Stream, StreamId};

use super::access::Touchers;
use super::order::Follower;
use super::{DeviceGraphs, Toucher};
use crate::holding::General;
use crate::lock::lock;
use crate::timeline::Moment;
use crate::{Buffer, Result};

/// Shared by a buffer and whatever else may use its memory. The last of them frees that.
pub(crate) struct Tie(Mutex<State>);

#[derive(Default)]
struct State {
    /// The buffer, once its owner has dropped it.
    dropped: Option<Buffer>,
    /// Where it is used outside graphs.
    streams: Vec<Stream>,
    followers: Vec<Weak<Follower>>,
    captures: Vec<Captured>,
}

struct Captured {
    capture: CaptureId,
    /// `None` for the capture that allocated it, which does not keep it.
    hold: Option<Weak<Hold>>,
    touchers: Touchers,
}

/// One graph's hold on a buffer.
pub(super) struct Hold {
    _tie: Arc<Tie>,
    _follower: Option<Arc<Follower>>,
}

impl Attachment for Hold {
    fn watches_launches(&self) -> bool {
        false
    }
}

impl Tie {
    pub fn new(own: &Stream) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { streams: vec![own.clone()], ..State::default() })))
    }

    /// Takes over a buffer that its owner drops.
    pub fn receive(self: Arc<Self>, buffer: Buffer) {
        lock(&self.0).dropped = Some(buffer);
    }

    /// Notes that the buffer is used on `stream` outside graphs.
    pub fn add_stream(&self, stream: &Stream) {
        let mut state = lock(&self.0);
        if state.streams.iter().all(|known| known.id() != stream.id()) {
            state.streams.push(stream.clone());
            state.followers.iter().filter_map(Weak::upgrade).for_each(|it| it.watch(stream));
        }
    }

    /// Notes that `stream`, which is not the buffer's own, is done with it after `last_work`.
    pub fn remove_stream(&self, stream: StreamId, last_work: &[Moment]) {
        let mut state = lock(&self.0);
        state.streams.retain(|known| known.id() != stream);
        for follower in state.followers.iter().filter_map(Weak::upgrade) {
            follower.order.await_once(last_work);
            follower.unwatch(stream);
        }
    }

    /// Runs a copy between the host and the buffer, with no launch across streams coming between.
    pub fn with_host<T>(&self, copy: impl FnOnce() -> T) -> T {
        let order = |follower: &Weak<Follower>| Some(follower.upgrade()?.order.clone());
        let mut orders: Vec<_> = lock(&self.0).followers.iter().filter_map(order).collect();
        orders.sort_by_key(Arc::as_ptr);
        orders.dedup_by_key(|order| Arc::as_ptr(order));
        let _held: Vec<_> = orders.iter().map(|order| order.host_copies.read()).collect();
        copy()
    }

    /// Gives a buffer that its owner has dropped to a new one.
    pub(super) fn take_back(self: Arc<Self>) -> Option<Buffer> {
        let buffer = lock(&self.0).dropped.take()?;
        buffer.general().tie.get_or_init(|| self);
        Some(buffer)
    }

    pub(super) fn add_follower(&self, follower: &Arc<Follower>) {
        lock(&self.0).add_follower(follower);
    }

    /// The memory's last owner in the capture counts as a writer on the buffer's own stream.
    pub(super) fn note_birth(&self, capture: CaptureId, own: &Stream) {
        let touchers = Touchers::written_by(Toucher::Named(own.clone()));
        lock(&self.0).captures.push(Captured { capture, hold: None, touchers });
    }

    /// Makes the graph of a capture on `stream` keep the buffer, unless it does already.
    pub(super) fn hold(
        self: &Arc<Self>,
        capture: &OpenCapture,
        stream: &Stream,
        general: &General,
    ) -> Result<()> {
        let session = DeviceGraphs::of(stream.device()).session_of(capture)?;
        general.users.iter().for_each(|user| self.add_stream(user.stream()));
        let not_followed = general.private.as_ref().map(|block| block.not_yet_followed());
        let mut state = lock(&self.0);
        state.captures.retain(|it| it.hold.as_ref().is_none_or(|hold| hold.strong_count() > 0));
        if state.captures.iter().any(|known| known.capture == capture.id()) {
            return Ok(());
        }
        let follower = session.as_ref().map(|session| Follower::new(&session.arena().order));
        if let Some(follower) = &follower {
            state.add_follower(follower);
            follower.order.await_once(&general.past_uses);
            follower.order.await_once(&not_followed.unwrap_or_default());
        }
        let hold = Arc::new(Hold { _tie: self.clone(), _follower: follower });
        let (id, weak) = (capture.id(), Some(Arc::downgrade(&hold)));
        state.captures.push(Captured { capture: id, hold: weak, touchers: Touchers::default() });
        drop(state);
        match session {
            Some(session) => lock(&session.holds).push(hold),
            None => capture.attach(hold)?,
        }
        Ok(())
    }

    /// Who has touched the buffer in a capture that holds it or allocated it.
    pub(super) fn with_touchers(
        &self,
        capture: CaptureId,
        body: impl FnOnce(&mut Touchers) -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.0);
        let found = state.captures.iter_mut().rfind(|known| known.capture == capture);
        found.map_or(Ok(()), |captured| body(&mut captured.touchers))
    }
}

impl State {
    fn add_follower(&mut self, follower: &Arc<Follower>) {
        self.followers.retain(|known| known.strong_count() > 0);
        self.followers.push(Arc::downgrade(follower));
        self.streams.iter().for_each(|stream| follower.watch(stream));
    }
}
