//! Ordering the launches of a pool's graphs.
//!
//! A launch counts as writing every buffer in the pool, and every buffer that its graphs keep. So
//! it takes a place in the order of each stream that such a buffer belongs to or is used on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use device_cache::graphs::PoolId;
use device_cache::graphs::internal::{
    Awaiter, Awaiters, DeviceCaptures, LaunchWatch, Membership, UnlockedLauncher,
};
use device_cache::{CaptureError, ErrorKind, Instance, Result};
use gpu_sys::lock::{BiasedLock, Mutex, RwLock, rank};
use gpu_sys::sync::SyncPoint;
use gpu_sys::{Event, Stream, StreamId};

use crate::internals::INTERNALS;

/// Orders the launches of the graphs in one pool. It is no user of the pool.
pub(crate) struct LaunchSequencer {
    pub captures: Arc<DeviceCaptures>,
    /// Biased, because a mutex alone would add 2% to the launch of a short graph.
    state: BiasedLock<rank::LaunchSequencer, State>,
    host_copies: Arc<RwLock<rank::HostCopies>>,
    pool: PoolId,
    awaiters: Arc<Awaiters>,
}

#[derive(Default)]
struct State {
    /// The streams of live buffers. Their watches hold them.
    watched: Vec<(StreamId, Weak<Stream>)>,
    /// What the next launch must follow besides: the last one, and the work on blocks freed since.
    awaited: Vec<SyncPoint>,
    /// Whether the pool is among its group's [`Awaiters`].
    is_listed: bool,
    /// Recorded anew for each wait.
    event: Option<Event>,
    /// Whether the last launch is all that is awaited, its stream is the only one watched, and the
    /// pool is exempt. Another launch on that stream then needs no wait and no submit lock.
    is_settled: bool,
    /// Whether the device's submit lock knows that the pool may launch without it.
    is_exempt: bool,
    /// How many sleeping buffers and pools its graphs may touch.
    bars: usize,
}

struct StreamWatch {
    sequencer: Arc<LaunchSequencer>,
    streams: Mutex<rank::StreamWatch, Vec<Arc<Stream>>>,
    is_barring: AtomicBool,
}

impl LaunchSequencer {
    pub fn new(Membership { id, parent, .. }: &Membership) -> Arc<Self> {
        Arc::new(Self {
            captures: DeviceCaptures::of(&parent.device),
            state: BiasedLock::default(),
            host_copies: Arc::default(),
            pool: *id,
            awaiters: parent.group.awaiters.clone(),
        })
    }

    pub fn new_watch(self: &Arc<Self>) -> Arc<dyn LaunchWatch> {
        let (streams, is_barring) = Default::default();
        Arc::new(StreamWatch { sequencer: self.clone(), streams, is_barring })
    }

    /// Calls `launch`, which queues a graph of the pool on the stream of `instance`.
    ///
    /// That work follows the pool's last launch and the earlier work on the buffers' streams, and
    /// precedes their later work. The host does not wait.
    #[inline]
    pub fn launch(
        self: &Arc<Self>,
        instance: &Instance,
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        instance.check_not_forked()?;
        let timeline = INTERNALS.timeline(instance);
        let unused = self.state.with(|state| match &mut state.awaited[..] {
            [last] if state.is_settled && Arc::ptr_eq(&last.timeline, timeline) => {
                launch().map(|()| last.stamp = timeline.now()).map(|()| None)
            }
            _ => Ok(Some(launch)),
        })?;
        unused.map_or(Ok(()), |launch| self.launch_with_waits(instance, launch))
    }

    /// Makes launches fail while `is_barred`, for the one reason that `flag` stands for.
    pub fn bar_launches(&self, flag: &AtomicBool, is_barred: bool) {
        self.state.with(|state| {
            state.bars += usize::from(is_barred);
            state.bars -= usize::from(flag.swap(is_barred, Relaxed));
            state.is_settled = false;
        });
    }

    pub fn awaited(&self) -> Vec<SyncPoint> {
        self.state.with(|state| state.awaited.clone())
    }

    /// Makes the next launch wait for this work too.
    pub fn await_once(self: &Arc<Self>, work: &[SyncPoint]) {
        if !work.is_empty() {
            self.state.with(|state| {
                self.join_awaiters(state);
                state.is_settled = false;
                work.iter().for_each(|point| point.merge_into(&mut state.awaited));
            });
        }
    }

    /// Makes `stream` follow the last launch, and the work on freed blocks.
    pub fn catch_up(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let follow = |point: &SyncPoint| match point.timeline.order_before(stream, point.stamp)? {
            followed if followed >= point.stamp => Ok(()),
            _ => Err(ErrorKind::Unordered.into()),
        };
        self.state.with(|state| state.awaited.iter().try_for_each(follow))
    }

    /// As `catch_up`, for a stream that another thread may be about to capture.
    pub fn catch_up_exclusively(&self, stream: &Stream) -> Result<()> {
        let _submitting = self.captures.submit_lock.exclusive();
        match self.captures.routed_streams().contains(&stream.id()) {
            true => Err(CaptureError::Capturing.into()),
            false => self.catch_up(stream),
        }
    }

    /// Makes later captures mark the awaited work. It comes before any change that adds to that work.
    fn join_awaiters(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.is_listed, true) {
            self.awaiters.add(self.pool, Arc::<Self>::downgrade(self));
        }
    }

    #[inline(never)]
    fn launch_with_waits(
        self: &Arc<Self>,
        instance: &Instance,
        launch: impl FnOnce() -> gpu_sys::Result<()>,
    ) -> Result<()> {
        let (stream, DeviceCaptures { device, submit_lock, .. }) =
            (instance.stream(), &*self.captures);
        if stream.device() != device {
            return Err(ErrorKind::WrongDevice.into());
        }
        stream.refuse_capture()?;
        let submitting = submit_lock.shared();
        let unused = self.state.with(|state| -> Result<_> {
            if !state.others_than(stream).is_empty() {
                return Ok(Some(launch));
            }
            self.join_awaiters(state);
            state.launch(instance, &[], launch)?;
            if !std::mem::replace(&mut state.is_exempt, true) {
                submit_lock.exempt(Arc::<Self>::downgrade(self));
            }
            state.is_settled = true;
            Ok(None)
        })?;
        drop(submitting);
        let Some(launch) = unused else { return Ok(()) };

        let _no_host_copies = self.host_copies.write();
        let _submitting = submit_lock.exclusive();
        let routed = self.captures.routed_streams();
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
            self.join_awaiters(state);
            state.launch(instance, &others, launch)
        })
    }
}

impl Awaiter for LaunchSequencer {
    fn mark_awaited_work(&self) {
        self.awaited().iter().for_each(|point| drop(point.is_done()));
        self.state.with(|state| {
            // A settled pool stays listed, since its launches take a shortcut past `join_awaiters`.
            if !state.is_settled && state.awaited.iter().all(SyncPoint::is_known_done) {
                state.is_listed = false;
                self.awaiters.remove(self.pool);
            }
        });
    }
}

impl Drop for LaunchSequencer {
    fn drop(&mut self) {
        if !self.captures.device.origin().is_forked() {
            self.awaiters.remove(self.pool);
        }
    }
}

impl UnlockedLauncher for LaunchSequencer {
    fn require_lock(&self) {
        self.state.with(|state| (state.is_settled, state.is_exempt) = (false, false));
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
        if self.bars > 0 {
            return Err(ErrorKind::Asleep("memory that the graph's pool uses".into()).into());
        }
        let stream = instance.stream();
        for point in &self.awaited {
            instance.wait_until(point).map_err(|error| match error.kind() {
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
        self.awaited.push(SyncPoint::now(INTERNALS.timeline(instance)));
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

impl LaunchWatch for StreamWatch {
    fn watch(&self, stream: &Stream) {
        let mut streams = self.streams.lock();
        if streams.iter().any(|known| known.id() == stream.id()) {
            return;
        }
        streams.push(self.sequencer.state.with(|State { watched, is_settled, .. }| {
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

    fn unwatch(&self, stream: StreamId) {
        self.streams.lock().retain(|known| known.id() != stream);
    }

    fn await_once(&self, work: &[SyncPoint]) {
        self.sequencer.await_once(work);
    }

    fn bar_launches(&self, is_barred: bool) {
        self.sequencer.bar_launches(&self.is_barring, is_barred);
    }

    fn host_copies(&self) -> Arc<RwLock<rank::HostCopies>> {
        self.sequencer.host_copies.clone()
    }
}

impl Drop for StreamWatch {
    fn drop(&mut self) {
        if *self.is_barring.get_mut() && !self.sequencer.captures.device.origin().is_forked() {
            self.bar_launches(false);
        }
    }
}

impl std::fmt::Debug for LaunchSequencer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("LaunchSequencer")
    }
}
