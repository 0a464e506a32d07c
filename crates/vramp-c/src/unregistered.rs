//! Streams that the caller has not registered, and may destroy at any time.
//!
//! The driver gives a new stream the handle of a destroyed one whose work may still be running. So
//! they are told apart by id, or by tag during a capture, and a stream's memory passes to a new one
//! only if the caller has said that it gets no more work, and that work has finished.

use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use device_cache::{DeviceCache, Instance};
use gpu_sys::{RawStream, Stream, StreamId, StreamTag};
use rustc_hash::FxHashMap;

use crate::lock;
use crate::status::Result;
use crate::users::{End, Sightings};

thread_local!(static THREAD: Arc<()> = Arc::default());

#[derive(Default)]
pub(crate) struct UnregisteredStreams {
    /// The latest stream with each handle. The per-thread default stream has one for each thread.
    entries: Mutex<FxHashMap<Slot, Entry>>,
    /// What streams that have ended leave to new unregistered ones, oldest first.
    ended: Mutex<Vec<Bequest>>,
    /// What streams that were unregistered leave to those that are registered later.
    given_up: Mutex<Vec<Bequest>>,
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
    /// It never names the stream to the driver, and passes on to the stream's heir. It is dropped
    /// when the stream is found to have been destroyed with no heir.
    pub instance: Arc<Instance>,
    pub sightings: Arc<Sightings>,
}

/// Memory that a stream has left behind.
pub(crate) struct Bequest {
    instance: Arc<Instance>,
    /// That stream may have it back at any time, and another once `end` has passed.
    from: StreamId,
    end: End,
}

/// The result of looking a stream up.
pub(crate) struct Seen {
    /// `None` if the stream is being captured and cannot be tagged.
    pub known: Option<Unregistered>,
    /// Whether another stream has turned out to be destroyed, and its memory to have no owner.
    pub has_abandoned: bool,
}

impl UnregisteredStreams {
    pub fn see(&self, cache: &DeviceCache, stream: &Stream, is_captured: bool) -> Result<Seen> {
        let (slot, mut id) = (slot_of(stream.as_raw()), (!is_captured).then(|| stream.id()));
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.get(&slot).filter(|it| it.is_surely(id)) {
            let known = entry.known.clone();
            drop(entries);
            known.sightings.see(stream)?;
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
                let instance = take_usable(&self.ended, stream)
                    .map_or_else(|| new_instance(cache, stream), Ok)?;
                let sightings = Sightings::new(stream.device());
                (Unregistered { instance, sightings }, destroyed.is_some())
            }
        };
        let mut gone = Vec::new();
        if thread.is_some() {
            gone.extend(entries.extract_if(|_, it| it.thread_has_ended()).map(|(_, it)| it));
            has_abandoned |= !gone.is_empty();
        }
        gone.extend(entries.insert(slot, Entry { id, tag, thread, known: known.clone() }));
        drop((entries, gone));
        known.sightings.see(stream)?;
        Ok(Seen { known: Some(known), has_abandoned })
    }

    /// Whether this stream, or an earlier one with its handle, is known.
    pub fn has_handle(&self, handle: RawStream) -> bool {
        lock(&self.entries).contains_key(&slot_of(handle))
    }

    /// Leaves the memory of a stream that gets no more work to a later stream.
    pub fn end(&self, known: Unregistered, stream: &Stream) -> Result<()> {
        if let Some(end) = known.sightings.see_for_the_last_time(stream)? {
            let entry = lock(&self.entries).remove(&slot_of(stream.as_raw()));
            lock(&self.ended).push(Bequest { instance: known.instance, from: stream.id(), end });
            drop(entry);
        }
        Ok(())
    }

    /// Leaves the idle memory of a stream that has been unregistered to one that is registered later.
    pub fn give_up(&self, bequest: Bequest) {
        lock(&self.given_up).push(bequest);
    }

    /// Gives such memory, if there is any that it may use, to a stream that is being registered.
    pub fn inherit(&self, registered: &Instance) {
        if let Some(instance) = take_usable(&self.given_up, registered.stream()) {
            // SAFETY: the work on it has finished, or is of this stream.
            unsafe { registered.inherit_idle_memory(&instance) };
        }
    }

    /// Forgets the streams that have no memory and that no pool or block refers to, since many may
    /// have been destroyed.
    pub fn forget_idle(&self) {
        let is_unused = |it: &Arc<Instance>| Arc::weak_count(it) == 0 && !it.holds_memory();
        let is_idle = |_: &Slot, Entry { known, .. }: &mut Entry| {
            Arc::strong_count(&known.sightings) == 1 && is_unused(&known.instance)
        };
        let idle: Vec<_> = lock(&self.entries).extract_if(is_idle).collect();
        drop(idle);
        for bequests in [&self.ended, &self.given_up] {
            let empty: Vec<_> =
                lock(bequests).extract_if(.., |it| is_unused(&it.instance)).collect();
            drop(empty);
        }
    }
}

impl Bequest {
    /// Takes all idle memory of a registered stream. `None` if a capture is in the way.
    pub fn take_from(cache: &DeviceCache, registered: &Instance) -> Result<Option<Self>> {
        let stream = registered.stream();
        let Some(end) = Sightings::new(stream.device()).see_for_the_last_time(stream)? else {
            return Ok(None);
        };
        let instance = new_instance(cache, stream)?;
        // SAFETY: no other stream gets this memory before `end` has passed.
        unsafe { instance.inherit_idle_memory(registered) };
        Ok(Some(Self { instance, from: stream.id(), end }))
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
fn take_usable(bequests: &Mutex<Vec<Bequest>>, stream: &Stream) -> Option<Arc<Instance>> {
    let mut bequests = lock(bequests);
    let own = bequests.iter().position(|it| it.from == stream.id());
    let index = own.or_else(|| bequests.iter().position(|it| it.end.has_passed() == Ok(true)))?;
    Some(bequests.remove(index).instance)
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
    (handle, (handle == RawStream::PER_THREAD_DEFAULT).then(|| std::thread::current().id()))
}
