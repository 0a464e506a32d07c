//! Ordering the launches of a pool's graphs.
//!
//! A launch counts as writing every buffer in the pool, and every buffer that its graphs keep. So
//! it takes a place in the order of each stream that such a buffer belongs to or is used on.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use gpu_sys::{Event, Stream, StreamId};

use super::DeviceGraphs;
use crate::lock::lock;
use crate::timeline::Moment;
use crate::{CaptureError, ErrorKind, Instance, Result};

/// Orders the launches of the graphs in one [pool](super::PrivatePool). It is no user of the pool.
#[derive(Clone)]
pub struct LaunchOrder(pub(super) Arc<Order>);

pub(super) struct Order {
    graphs: Arc<DeviceGraphs>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The streams of live buffers. Their followers hold them.
    watched: Vec<(StreamId, Weak<Stream>)>,
    /// What the next launch must follow besides: the last one, and the work on blocks freed since.
    awaited: Vec<Moment>,
    /// Recorded anew for each wait.
    event: Option<Event>,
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
        let (order, id, timeline) = (&*self.0, instance.stream().id(), instance.timeline());
        instance.lease().check_not_forked()?;
        {
            let (_turn, mut state) = (order.graphs.turn_on_one_stream(), lock(&order.state));
            if state.watched.iter().all(|&(watched, _)| watched == id)
                && let [last] = &mut state.awaited[..]
                && Arc::ptr_eq(&last.timeline, timeline)
            {
                launch()?;
                last.stamp = timeline.now();
                return Ok(());
            }
        }
        order.launch_across_streams(instance, launch)
    }
}

impl Order {
    pub fn new(graphs: &Arc<DeviceGraphs>) -> Arc<Self> {
        Arc::new(Self { graphs: graphs.clone(), state: Mutex::default() })
    }

    pub fn await_once(&self, moments: &[Moment]) {
        let awaited = &mut lock(&self.state).awaited;
        awaited.retain(|moment| moment.timeline.finished() < moment.stamp);
        moments.iter().for_each(|moment| moment.merge_into(awaited));
    }

    /// Makes `stream` follow the last launch, and the work on freed blocks.
    pub fn catch_up(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let follow = |moment: &Moment| match moment.timeline.order_before(stream, moment.stamp)? {
            followed if followed >= moment.stamp => Ok(()),
            _ => Err(ErrorKind::Unordered.into()),
        };
        lock(&self.state).awaited.iter().try_for_each(follow)
    }

    #[inline(never)]
    fn launch_across_streams(
        &self,
        instance: &Instance,
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        let stream = instance.stream();
        if stream.device() != self.graphs.device() {
            return Err(ErrorKind::WrongDevice.into());
        }
        let (_turn, mut state) = (self.graphs.turn_across_streams(), lock(&self.state));
        stream.refuse_capture()?;
        state.watched.retain(|(_, watched)| watched.strong_count() > 0);
        let others = state.watched.iter().filter(|(id, _)| *id != stream.id());
        let others: Vec<_> = others.filter_map(|(_, other)| other.upgrade()).collect();
        for other in &others {
            if !other.is_in_reach() || self.graphs.is_routed(other) || other.is_capturing()? {
                return Err(CaptureError::Unordered.into());
            }
        }
        for moment in &state.awaited {
            instance.wait_until(moment).map_err(|error| match error.kind() {
                ErrorKind::Unordered => CaptureError::Unordered.into(),
                _ => error,
            })?;
        }
        if state.event.is_none() && !others.is_empty() {
            state.event = Some(stream.device().new_event()?);
        }
        let State { awaited, event, .. } = &mut *state;
        let event = event.as_ref().filter(|_| !others.is_empty());
        if let Some(event) = event {
            for other in &others {
                match other.device() == stream.device() {
                    true => event.record(other).and_then(|()| stream.wait_event(event))?,
                    false => stream.wait_stream(other)?,
                }
            }
        }
        launch()?;
        *awaited = vec![Moment::now(instance.timeline())];
        let hold_back = |event: &Event| {
            event.record(stream)?;
            others.iter().try_for_each(|other| other.wait_event(event))
        };
        if let Some(Err(error)) = event.map(hold_back) {
            // Nothing else would keep the buffers' later work from racing with the launch.
            stream.synchronize().or_else(|_| stream.device().synchronize())?;
            tracing::warn!(%error, "waited on the host for a launch that could not be ordered");
        }
        Ok(())
    }
}

impl Follower {
    pub fn new(order: &Arc<Order>) -> Arc<Self> {
        Arc::new(Self { order: order.clone(), streams: Mutex::default() })
    }

    pub fn watch(&self, stream: &Stream) {
        let (mut streams, watched) = (lock(&self.streams), &mut lock(&self.order.state).watched);
        if streams.iter().any(|known| known.id() == stream.id()) {
            return;
        }
        watched.retain(|(_, known)| known.strong_count() > 0);
        let known =
            watched.iter().filter(|(id, _)| *id == stream.id()).find_map(|it| it.1.upgrade());
        streams.push(known.unwrap_or_else(|| {
            let new = Arc::new(stream.clone());
            watched.push((stream.id(), Arc::downgrade(&new)));
            new
        }));
    }
}

impl fmt::Debug for LaunchOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LaunchOrder")
    }
}
