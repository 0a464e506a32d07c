//! Streams that the caller has not registered, and may destroy at any time.
//!
//! The driver gives a new stream the handle of a destroyed one whose work may still be running. So
//! they are told apart by id, or by tag during a capture, and a stream's memory passes to a new one
//! only if the caller has said that it gets no more work, and that work has finished.

use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use device_cache::{DeviceCache, Instance};
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::{Scope, SyncPoint, Timeline};
use gpu_sys::{RawStream, Stream, StreamId, StreamTag};
use rustc_hash::FxHashMap;

use crate::status::Result;

thread_local!(static THREAD: Arc<()> = Arc::default());

#[derive(Default)]
pub(super) struct UnregisteredStreams(Mutex<rank::UnregisteredStreams, State>);

#[derive(Default)]
struct State {
    /// The latest stream with each handle. The per-thread default stream has one for each thread.
    entries: FxHashMap<Slot, Entry>,
    /// What streams that have ended leave to new unregistered ones, oldest first.
    ended: Vec<IdleMemory>,
    /// What streams that were unregistered leave to those that are registered later.
    given_up: Vec<IdleMemory>,
}

type Slot = (RawStream, Option<ThreadId>);

struct Entry {
    /// `None` while it has been seen only during captures.
    id: Option<StreamId>,
    tag: Option<StreamTag>,
    /// For a per-thread default stream. It lives as long as the thread.
    thread: Option<Weak<()>>,
    known: Unregistered,
}

#[derive(Clone)]
pub(crate) struct Unregistered {
    /// It never names the stream to the driver. If the stream ends, it passes to a later one, and if
    /// the stream is found to have been destroyed, it is dropped.
    pub instance: Arc<Instance>,
    pub timeline: Arc<Timeline>,
}

/// Memory that a stream has left behind.
pub(super) struct IdleMemory {
    instance: Arc<Instance>,
    /// That stream may have it back at any time, and another once `end` is done.
    from: StreamId,
    end: SyncPoint,
}

/// The result of looking a stream up.
pub(super) struct Seen {
    /// `None` if the stream is being captured and cannot be tagged.
    pub known: Option<Unregistered>,
    /// Whether another stream has turned out to be destroyed, and its memory to have no owner.
    pub has_abandoned: bool,
}

impl UnregisteredStreams {
    pub fn see(&self, cache: &DeviceCache, stream: &Stream, is_captured: bool) -> Result<Seen> {
        let (slot, mut id) = (slot_of(stream.as_raw()), (!is_captured).then(|| stream.id()));
        let mut state = self.0.lock();
        let State { entries, ended, .. } = &mut *state;
        if let Some(entry) = entries.get(&slot).filter(|it| it.is_surely(id)) {
            let known = entry.known.clone();
            drop(state);
            known.timeline.mark_if_asked(stream)?;
            return Ok(Seen { known: Some(known), has_abandoned: false });
        }
        let thread = slot.1.map(|_| THREAD.try_with(Arc::downgrade).unwrap_or_default());
        // Also outside a capture, so that the stream is recognised in a later one.
        let tag = if thread.is_some() { None } else { stream.tag()? };
        if is_captured && thread.is_none() && tag.is_none() {
            return Ok(Seen { known: None, has_abandoned: false });
        }
        let (known, mut has_abandoned) = match entries.get(&slot) {
            Some(same) if tag.is_some() && same.tag == tag && same.id.and(id).is_none() => {
                id = id.or(same.id);
                (same.known.clone(), false)
            }
            destroyed => {
                let instance =
                    take_usable(ended, stream).map_or_else(|| new_instance(cache, stream), Ok)?;
                let timeline = Timeline::new(stream.device(), Scope::UnnamedStream);
                (Unregistered { instance, timeline }, destroyed.is_some())
            }
        };
        let mut gone = Vec::new();
        if thread.is_some() {
            gone.extend(entries.extract_if(|_, it| it.thread_has_ended()).map(|(_, it)| it));
            has_abandoned |= !gone.is_empty();
        }
        gone.extend(entries.insert(slot, Entry { id, tag, thread, known: known.clone() }));
        drop((state, gone));
        known.timeline.mark_if_asked(stream)?;
        Ok(Seen { known: Some(known), has_abandoned })
    }

    /// Whether this stream, or an earlier one with its handle, is known.
    pub fn has_handle(&self, handle: RawStream) -> bool {
        self.0.lock().entries.contains_key(&slot_of(handle))
    }

    /// Leaves the memory of a stream that gets no more work to a later stream.
    pub fn end(
        &self,
        Unregistered { instance, timeline }: Unregistered,
        stream: &Stream,
    ) -> Result<()> {
        if timeline.mark_final(stream)? {
            let mut state = self.0.lock();
            state.ended.push(IdleMemory {
                instance,
                from: stream.id(),
                end: SyncPoint::now(&timeline),
            });
            state.entries.remove(&slot_of(stream.as_raw()));
        }
        Ok(())
    }

    /// Leaves the idle memory of a stream that has been unregistered to one that is registered later.
    pub fn give_up(&self, idle: Option<IdleMemory>) {
        self.0.lock().given_up.extend(idle);
    }

    /// Gives such memory, if there is any that it may use, to a stream that is being registered.
    pub fn inherit(&self, registered: &Instance) {
        let usable = take_usable(&mut self.0.lock().given_up, registered.stream());
        if let Some(instance) = usable {
            // SAFETY: the work on it has finished, or is of this stream.
            unsafe { registered.inherit_idle_memory(&instance) };
        }
    }

    /// Forgets the streams that have no memory, and that no pool or block refers to.
    pub fn forget_idle(&self) {
        let is_unused = |it: &Arc<Instance>| Arc::weak_count(it) == 0 && !it.holds_memory();
        let State { entries, ended, given_up } = &mut *self.0.lock();
        entries.retain(|_, it| {
            Arc::strong_count(&it.known.timeline) > 1 || !is_unused(&it.known.instance)
        });
        [ended, given_up].into_iter().for_each(|list| list.retain(|it| !is_unused(&it.instance)));
    }
}

impl IdleMemory {
    /// Takes all idle memory of a registered stream. `None` if a capture is in the way.
    pub fn take_from(cache: &DeviceCache, registered: &Instance) -> Result<Option<Self>> {
        let stream = registered.stream();
        let timeline = Timeline::new(stream.device(), Scope::UnnamedStream);
        if !timeline.mark_final(stream)? {
            return Ok(None);
        }
        let instance = new_instance(cache, stream)?;
        // SAFETY: no other stream gets this memory before `end` is done.
        unsafe { instance.inherit_idle_memory(registered) };
        Ok(Some(Self { instance, from: stream.id(), end: SyncPoint::now(&timeline) }))
    }

    /// Returns it to the stream that it was taken from.
    pub fn give_back(self, registered: &Instance) {
        if self.from == registered.stream().id() {
            // SAFETY: the work on it is of this stream.
            unsafe { registered.inherit_idle_memory(&self.instance) };
        }
    }
}

/// A stream is not made to wait for one that is busy, which might be waiting for it.
fn take_usable(list: &mut Vec<IdleMemory>, stream: &Stream) -> Option<Arc<Instance>> {
    let own = list.iter().position(|it| it.from == stream.id());
    let index = own.or_else(|| list.iter().position(|it| it.end.is_done() == Ok(true)))?;
    Some(list.remove(index).instance)
}

impl Entry {
    /// Whether it is the stream in its slot that has this id, without asking the driver for a tag.
    fn is_surely(&self, id: Option<StreamId>) -> bool {
        self.thread.is_some() || id.is_some() && self.id == id
    }

    fn thread_has_ended(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.strong_count() == 0)
    }
}

fn new_instance(cache: &DeviceCache, stream: &Stream) -> Result<Arc<Instance>> {
    Ok(Arc::new(cache.instance(&stream.stand_in())?))
}

fn slot_of(handle: RawStream) -> Slot {
    (handle, handle.is_per_thread().then(|| std::thread::current().id()))
}
