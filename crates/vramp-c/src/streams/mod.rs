//! What is known of a stream handle: that it is registered, or only which stream it is just now.

mod fast_table;
mod unregistered;

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use device_cache::{DeviceCache, Instance};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Scope, Timeline};
use gpu_sys::{CaptureId, Device, OpenCapture, RawStream, Stream};
use graph_pool::framework::Caller;
use rustc_hash::FxHashMap;

use crate::status::{Result, Status};
use fast_table::FastTable;
use unregistered::{IdleMemory, Seen, Unregistered, UnregisteredStreams};

/// One device's streams.
pub(crate) struct Streams {
    cache: DeviceCache,
    device: Device,
    /// It stays empty while a trace is recorded, which needs each length as it was asked for.
    fast_table: FastTable,
    registry: Mutex<rank::RegisteredStreams, Registry>,
    unregistered: UnregisteredStreams,
}

#[derive(Default)]
struct Registry {
    registered: FxHashMap<RawStream, Registration>,
    /// The holders of streams that could be neither unregistered nor registered again.
    leaving: FxHashMap<RawStream, Arc<()>>,
    /// The timelines of the graphs that unannounced captures make.
    graphs: FxHashMap<CaptureId, Weak<Timeline>>,
}

struct Registration {
    instance: Instance,
    /// That of the stream alone. The instance's own may follow the whole device.
    timeline: Arc<Timeline>,
    /// Whatever may pass the handle to the driver holds a count of it.
    holders: Arc<()>,
}

/// A stream during one call.
pub(crate) enum NamedStream {
    Registered(Instance, Arc<Timeline>),
    Unregistered {
        /// A borrow that must not outlive the call.
        stream: Stream,
        /// `None` if it is being captured and cannot be tagged.
        known: Option<Unregistered>,
        is_captured: bool,
    },
}

impl NamedStream {
    pub fn caller(&self) -> Caller<'_> {
        match *self {
            Self::Registered(ref instance, _) => Caller::Registered(instance),
            Self::Unregistered { ref stream, ref known, is_captured } => Caller::Unregistered {
                stream,
                instance: known.as_ref().map(|it| &it.instance),
                is_captured,
            },
        }
    }
}

impl Streams {
    pub fn new(cache: &DeviceCache) -> Result<Self> {
        let (cache, device, fast_table) = (cache.clone(), cache.device().clone(), FastTable::new());
        let (registry, unregistered) = Default::default();
        let streams = Self { cache, device, fast_table, registry, unregistered };
        // A second borrow of the stream would count as another one, if a capture blocked it just now.
        streams.insert(&streams.cache.default_instance()?, Arc::default(), None);
        Ok(streams)
    }

    /// The instance of a registered stream, if the fast path may use it.
    ///
    /// # Safety
    /// The stream must not be unregistered while the result is in use.
    #[inline(always)]
    pub unsafe fn fast_path(&self, raw: RawStream) -> Option<&Instance> {
        // SAFETY: passed on to the caller.
        unsafe { self.fast_table.get(raw) }
            .filter(|_| raw != RawStream::DEFAULT || !self.device.has_foreign_context())
    }

    pub fn is_registered(&self, raw: RawStream) -> bool {
        self.registry.lock().registered.contains_key(&raw)
    }

    /// Also says whether another stream has turned out to be destroyed, and its memory to have no owner.
    ///
    /// # Safety
    /// `raw` must be live until the result is dropped.
    pub unsafe fn name(&self, raw: RawStream) -> Result<(NamedStream, bool)> {
        let raw = self.device.stream_as_meant(raw);
        if let Some(Registration { instance, timeline, .. }) =
            self.registry.lock().registered.get(&raw)
        {
            return Ok((NamedStream::Registered(instance.clone(), timeline.clone()), false));
        }
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.device.borrow_stream_of_any_context(raw, None) }?;
        let is_captured = stream.is_capturing()?;
        let Seen { known, has_abandoned } =
            self.unregistered.see(&self.cache, &stream, is_captured)?;
        Ok((NamedStream::Unregistered { stream, known, is_captured }, has_abandoned))
    }

    /// What tells when the work that a stream is given from now on has finished.
    pub fn timeline_of(&self, stream: &NamedStream) -> Result<Arc<Timeline>> {
        let (stream, known, is_captured) = match stream {
            NamedStream::Registered(_, timeline) => return Ok(timeline.clone()),
            NamedStream::Unregistered { stream, known, is_captured } => {
                (stream, known, is_captured)
            }
        };
        match (is_captured.then(|| stream.capture()).transpose()?.flatten(), known) {
            // Nobody has announced it, so its end cannot be seen.
            (Some(capture), _) if !self.device.has_open_capture() => self.graph_timeline(&capture),
            (_, Some(known)) => Ok(known.timeline.clone()),
            (_, None) => Ok(Timeline::new(&self.device, Scope::UnnamedStream)),
        }
    }

    /// Notes that a stream gets no more work, so that a later one may take over its memory.
    ///
    /// # Safety
    /// `raw` must be live during the call.
    pub unsafe fn end(&self, raw: RawStream) -> Result<()> {
        let raw = self.device.stream_as_meant(raw);
        if !self.unregistered.has_handle(raw) {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.device.borrow_stream_of_any_context(raw, None) }?;
        let known = self.known_outside_capture(&stream)?;
        known.map_or(Ok(()), |known| self.unregistered.end(known, &stream))
    }

    /// # Safety
    /// `raw` must be live until it has been unregistered.
    pub unsafe fn register(&self, raw: RawStream) -> Result<()> {
        if raw == RawStream::PER_THREAD_DEFAULT {
            let message = "the per-thread default stream cannot be registered";
            return Err(Status::InvalidArgument.because(message));
        }
        if !self.is_registered(raw) {
            let holders = self.registry.lock().leaving.remove(&raw).unwrap_or_default();
            // SAFETY: passed on to the caller.
            self.unregistered.inherit(&unsafe { self.register_with(raw, holders, None) }?);
        }
        Ok(())
    }

    /// `wait_for_blocks` must wait for the freed blocks that need the stream with this timeline.
    ///
    /// # Safety
    /// If it is registered, `raw` must be live, and no other thread may be using it.
    pub unsafe fn unregister(
        &self,
        raw: RawStream,
        wait_for_blocks: impl FnOnce(&Arc<Timeline>) -> Result<()>,
    ) -> Result<()> {
        let (mut idle, mut outcome, mut timeline) = (None, Ok(()), None);
        // SAFETY: passed on to the caller.
        let holders = match unsafe { self.remove(raw) } {
            Some(registration) => {
                timeline = Some(Arc::downgrade(&registration.timeline));
                let take_idle = |()| IdleMemory::take_from(&self.cache, &registration.instance);
                outcome =
                    wait_for_blocks(&registration.timeline).and_then(take_idle).map(|it| idle = it);
                Some(registration.holders)
            }
            None => self.registry.lock().leaving.remove(&raw),
        };
        let Some(holders) = holders else { return Ok(()) };
        // Graphs that have gone may still hold it.
        if Arc::strong_count(&holders) > 1 && outcome.is_ok() && !self.device.poll_deferred() {
            outcome = self
                .device
                .synchronize_timeout(self.cache.max_wait())
                .map(drop)
                .map_err(Into::into);
        }
        if Arc::strong_count(&holders) == 1 {
            self.unregistered.give_up(idle);
            return Ok(());
        }
        // SAFETY: it stays registered, so the caller keeps it alive.
        let instance =
            unsafe { self.register_with(raw, holders, timeline.and_then(|it| it.upgrade())) }?;
        if let Some(idle) = idle {
            idle.give_back(&instance);
        }
        outcome?;
        Err(Status::InUse
            .because("the stream stays registered: a block, a pool or a capture uses it"))
    }

    /// Forgets the unregistered streams that hold nothing, since many may have been destroyed.
    pub fn forget_idle(&self) {
        self.unregistered.forget_idle();
    }

    /// All blocks that one capture uses share a timeline, so a poll does not grow with their number.
    fn graph_timeline(&self, capture: &OpenCapture) -> Result<Arc<Timeline>> {
        let known = self.registry.lock().graphs.get(&capture.id()).and_then(Weak::upgrade);
        if let Some(timeline) = known {
            return Ok(timeline);
        }
        let timeline = Timeline::of_graph(capture)?;
        let graphs = &mut self.registry.lock().graphs;
        graphs.retain(|_, it| it.strong_count() > 0);
        graphs.insert(capture.id(), Arc::downgrade(&timeline));
        Ok(timeline)
    }

    fn known_outside_capture(&self, stream: &Stream) -> Result<Option<Unregistered>> {
        if stream.is_capturing()? {
            return Ok(None);
        }
        Ok(self.unregistered.see(&self.cache, stream, false)?.known)
    }

    /// # Safety
    /// `raw` must be live for as long as `holders` has another count.
    unsafe fn register_with(
        &self,
        raw: RawStream,
        holders: Arc<()>,
        timeline: Option<Arc<Timeline>>,
    ) -> Result<Instance> {
        // SAFETY: passed on to the caller.
        let stream = unsafe {
            self.device.borrow_stream_of_any_context(raw, Some(Box::new(holders.clone())))
        };
        let instance = stream.map_err(Into::into).and_then(|stream| self.cache.instance(&stream));
        if instance.is_err() && Arc::strong_count(&holders) > 1 {
            self.registry.lock().leaving.insert(raw, holders.clone());
        }
        let instance = instance?;
        // After a failure that memory only stays idle until a trim.
        if self.unregistered.has_handle(raw)
            && let Ok(Some(known)) = self.known_outside_capture(instance.stream())
        {
            // SAFETY: both stand for the same stream.
            unsafe { instance.inherit_idle_memory(&known.instance) };
        }
        self.insert(&instance, holders, timeline);
        Ok(instance)
    }

    /// It does nothing if another thread has been first.
    fn insert(&self, instance: &Instance, holders: Arc<()>, timeline: Option<Arc<Timeline>>) {
        let timeline = timeline.unwrap_or_else(|| {
            let timeline = Timeline::new(&self.device, Scope::Stream);
            timeline.open(instance.stream());
            timeline
        });
        let new = Registration { instance: instance.clone(), timeline, holders };
        let (raw, mut registry) = (instance.stream().as_raw(), self.registry.lock());
        if let Entry::Vacant(entry) = registry.registered.entry(raw) {
            entry.insert(new);
            let fast = self.cache.recording_path().is_none().then(|| instance.clone());
            // SAFETY: the lock is held, and the stream was not registered.
            unsafe { self.fast_table.replace(raw, fast) };
        }
    }

    /// The default stream stays.
    ///
    /// # Safety
    /// No other thread may be using the stream.
    unsafe fn remove(&self, raw: RawStream) -> Option<Registration> {
        let mut registry = self.registry.lock();
        let registration =
            (raw != RawStream::DEFAULT).then(|| registry.registered.remove(&raw))??;
        // SAFETY: the lock is held, and the rest is the caller's promise.
        unsafe { self.fast_table.replace(raw, None) };
        Some(registration)
    }
}
