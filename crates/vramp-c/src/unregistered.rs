//! Streams that the caller has not registered, and may destroy at any time.
//!
//! The driver gives a new stream the handle of a destroyed one whose work may still be running. So
//! they are told apart by id, or by tag during a capture, and the new stream gets the old one's memory
//! only if it can be made to wait for that work.

use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use device_cache::{DeviceCache, Instance};
use gpu_sys::{RawStream, Stream, StreamId, StreamTag};
use rustc_hash::FxHashMap;

use crate::lock;
use crate::status::Result;
use crate::users::Sightings;

thread_local!(static THREAD: Arc<()> = Arc::default());

/// The latest stream with each handle. The per-thread default stream has one for each thread.
#[derive(Default)]
pub(crate) struct UnregisteredStreams(Mutex<FxHashMap<Slot, Entry>>);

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
        let mut entries = lock(&self.0);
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
            Some(ended) if ended.known.sightings.order_before(stream, is_captured)? => {
                (Unregistered::new(stream, ended.known.instance.clone()), false)
            }
            destroyed => {
                let instance = Arc::new(cache.instance(&stream.to_foreign())?);
                (Unregistered::new(stream, instance), destroyed.is_some())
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
        lock(&self.0).contains_key(&slot_of(handle))
    }

    /// Forgets the streams that no pool and no block refers to, since many may have been destroyed.
    /// It follows a trim, which has left them nothing to keep.
    pub fn forget_idle(&self) {
        let is_idle = |_: &Slot, Entry { known, .. }: &mut Entry| {
            Arc::weak_count(&known.instance) == 0 && Arc::strong_count(&known.sightings) == 1
        };
        let idle: Vec<_> = lock(&self.0).extract_if(is_idle).collect();
        drop(idle);
    }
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

impl Unregistered {
    fn new(stream: &Stream, instance: Arc<Instance>) -> Self {
        Self { instance, sightings: Sightings::new(stream.device()) }
    }
}

fn slot_of(handle: RawStream) -> Slot {
    (handle, (handle == RawStream::PER_THREAD_DEFAULT).then(|| std::thread::current().id()))
}
