//! Ordering the launches of a pool's graphs.
//!
//! A launch counts as writing every buffer in the pool, and every buffer that its graphs keep. So
//! it takes a place in the order of each stream that such a buffer belongs to or is used on.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use gpu_sys::{Event, Stream, StreamId};

use super::DeviceGraphs;
use crate::lock::{BiasedLock, lock};
use crate::timeline::Moment;
use crate::{CaptureError, ErrorKind, Instance, Result};

/// Orders the launches of the graphs in one [pool](super::PrivatePool). It is no user of the pool.
#[derive(Clone)]
pub struct LaunchOrder(pub(super) Arc<Order>);

pub(super) struct Order {
    graphs: Arc<DeviceGraphs>,
    /// Biased, because a mutex alone would add 2% to the launch of a short graph.
    state: BiasedLock<State>,
    /// Read during a copy between the host and one of its buffers, which may take too long for a
    /// turn. It is taken before a turn.
    pub host_copies: RwLock<()>,
}

#[derive(Default)]
struct State {
    /// The streams of live buffers. Their followers hold them.
    watched: Vec<(StreamId, Weak<Stream>)>,
    /// What the next launch must follow besides: the last one, and the work on blocks freed since.
    awaited: Vec<Moment>,
    /// Recorded anew for each wait.
    event: Option<Event>,
    /// Whether the last launch is all that is awaited, its stream is the only one watched, and the
    /// device lists this order. Another launch on that stream then needs no wait and no turn.
    is_settled: bool,
    is_listed: bool,
}

/// Keeps one buffer's streams in an order.
pub(super) struct Follower {
    pub order: Arc<Order>,
    streams: Mutex<Vec<Arc<Stream>>>,
}

impl LaunchOrder {
    /// Calls `launch`, which queues a graph of the pool on the stream of `instance`.
    ///
    /// That work follows the pool's last launch and the earlier work on the buffers' streams, and
    /// precedes their later work. The host does not wait.
    #[inline]
    pub fn launch(
        &self,
        instance: &Instance,
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        instance.lease().check_not_forked()?;
        let timeline = instance.timeline();
        let unused = self.0.state.with(|state| match &mut state.awaited[..] {
            [last] if state.is_settled && Arc::ptr_eq(&last.timeline, timeline) => {
                launch().map(|()| last.stamp = timeline.now()).map(|()| None)
            }
            _ => Ok(Some(launch)),
        })?;
        unused.map_or(Ok(()), |launch| self.0.launch_with_waits(instance, launch))
    }
}

impl Order {
    pub fn new(graphs: &Arc<DeviceGraphs>) -> Arc<Self> {
        let (state, host_copies) = (BiasedLock::new(State::default()), RwLock::default());
        Arc::new(Self { graphs: graphs.clone(), state, host_copies })
    }

    pub fn unsettle(&self) {
        self.state.with(|state| (state.is_settled, state.is_listed) = (false, false));
    }

    pub fn awaited(&self) -> Vec<Moment> {
        self.state.with(|state| state.awaited.clone())
    }

    /// Records an event behind what is awaited, while its streams are not yet captured.
    pub fn mark_awaited(&self) {
        self.awaited().iter().for_each(|moment| drop(moment.timeline.poll(moment.stamp)));
    }

    /// As `catch_up`, for a stream that another thread may be about to capture.
    pub fn catch_up_in_turn(&self, stream: &Stream) -> Result<()> {
        let _turn = self.graphs.turns.exclusive();
        match self.graphs.routed_streams().contains(&stream.id()) {
            true => Err(CaptureError::Capturing.into()),
            false => self.catch_up(stream),
        }
    }

    pub fn await_once(&self, moments: &[Moment]) {
        if !moments.is_empty() {
            self.state.with(|state| {
                state.is_settled = false;
                state.awaited.retain(|moment| moment.timeline.finished() < moment.stamp);
                moments.iter().for_each(|moment| moment.merge_into(&mut state.awaited));
            });
        }
    }

    /// Makes `stream` follow the last launch, and the work on freed blocks.
    pub fn catch_up(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let follow = |moment: &Moment| match moment.timeline.order_before(stream, moment.stamp)? {
            followed if followed >= moment.stamp => Ok(()),
            _ => Err(ErrorKind::Unordered.into()),
        };
        self.state.with(|state| state.awaited.iter().try_for_each(follow))
    }

    #[inline(never)]
    fn launch_with_waits(
        self: &Arc<Self>,
        instance: &Instance,
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        let (stream, graphs) = (instance.stream(), &*self.graphs);
        if stream.device() != graphs.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        stream.refuse_capture()?;
        let turn = graphs.turns.shared();
        let unused = self.state.with(|state| -> Result<_> {
            if !state.others_than(stream).is_empty() {
                return Ok(Some(launch));
            }
            state.launch(instance, &[], launch)?;
            if !std::mem::replace(&mut state.is_listed, true) {
                graphs.turns.list_as_settled(self);
            }
            state.is_settled = true;
            Ok(None)
        })?;
        drop(turn);
        let Some(launch) = unused else { return Ok(()) };

        let _no_host_copies = self.host_copies.write().unwrap_or_else(PoisonError::into_inner);
        let _turn = graphs.turns.exclusive();
        let routed = graphs.routed_streams();
        self.state.with(|state| {
            let others = state.others_than(stream);
            // A capture that began after the launch would swallow the wait for it.
            if !others.is_empty() && routed.contains(&stream.id()) {
                return Err(CaptureError::Capturing.into());
            }
            for other in &others {
                if !other.is_in_reach() || routed.contains(&other.id()) || other.is_capturing()? {
                    return Err(CaptureError::Unordered.into());
                }
            }
            state.launch(instance, &others, launch)
        })
    }
}

impl State {
    fn others_than(&mut self, stream: &Stream) -> Vec<Arc<Stream>> {
        self.watched.retain(|(_, watched)| watched.strong_count() > 0);
        let others = self.watched.iter().filter(|(id, _)| *id != stream.id());
        others.filter_map(|(_, other)| other.upgrade()).collect()
    }

    /// Launches after what is awaited, and within the order of `others`.
    fn launch(
        &mut self,
        instance: &Instance,
        others: &[Arc<Stream>],
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        let stream = instance.stream();
        for moment in &self.awaited {
            instance.wait_until(moment).map_err(|error| match error.kind() {
                ErrorKind::Unordered => CaptureError::Unordered.into(),
                _ => error,
            })?;
        }
        let event = match &mut self.event {
            _ if others.is_empty() => None,
            Some(event) => Some(&*event),
            unset => Some(&*unset.insert(stream.device().new_event()?)),
        };
        for other in others {
            match event.filter(|_| other.device() == stream.device()) {
                Some(event) => event.record(other).and_then(|()| stream.wait_event(event))?,
                None => stream.wait_stream(other)?,
            }
        }
        launch()?;
        self.awaited.clear();
        self.awaited.push(Moment::now(instance.timeline()));
        let hold_back = |event: &Event| {
            event.record(stream)?;
            others.iter().try_for_each(|other| other.wait_event(event))
        };
        if let Some(Err(error)) = event.map(hold_back) {
            // Nothing else would keep the buffers' later work from racing with the launch.
            stream.finish_unordered()?;
            tracing::warn!(%error, "waited on the host for a launch that could not be ordered");
        }
        Ok(())
    }
}

impl Follower {
    pub fn new(order: &Arc<Order>) -> Arc<Self> {
        Arc::new(Self { order: order.clone(), streams: Mutex::default() })
    }

    pub fn unwatch(&self, stream: StreamId) {
        lock(&self.streams).retain(|known| known.id() != stream);
    }

    pub fn watch(&self, stream: &Stream) {
        let mut streams = lock(&self.streams);
        if streams.iter().any(|known| known.id() == stream.id()) {
            return;
        }
        streams.push(self.order.state.with(|State { watched, is_settled, .. }| {
            watched.retain(|(_, known)| known.strong_count() > 0);
            let mut known = watched.iter().filter(|(id, _)| *id == stream.id());
            known.find_map(|(_, known)| known.upgrade()).unwrap_or_else(|| {
                let new = Arc::new(stream.clone());
                watched.push((stream.id(), Arc::downgrade(&new)));
                *is_settled = false;
                new
            })
        }));
    }
}

impl fmt::Debug for LaunchOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LaunchOrder")
    }
}
