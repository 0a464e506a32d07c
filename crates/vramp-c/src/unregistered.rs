//! Streams that the caller has not registered, and may destroy at any time.
//!
//! The driver gives a new stream the handle of a destroyed one whose work may still be running. So
//! they are told apart by id, and the new stream gets the old one's memory only if it can be made
//! to wait for that work.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use device_cache::{DeviceCache, Instance};
use gpu_sys::{RawStream, Stream, StreamId};

use crate::lock;
use crate::status::Result;
use crate::users::Sightings;

/// So many unregistered streams keep their freed blocks at hand.
const MAX_KNOWN: usize = 64;

/// The latest used first.
#[derive(Default)]
pub(crate) struct UnregisteredStreams(Mutex<VecDeque<Unregistered>>);

#[derive(Clone)]
pub(crate) struct Unregistered {
    id: StreamId,
    /// It never names the stream to the driver, and passes on to the stream's heir.
    pub instance: Instance,
    pub sightings: Arc<Sightings>,
}

impl UnregisteredStreams {
    /// What is known of a stream that is not being captured, and whether finding that out has left
    /// another stream's memory with no owner.
    pub fn see(&self, cache: &DeviceCache, stream: &Stream) -> Result<(Unregistered, bool)> {
        let mut known = lock(&self.0);
        let index = known.iter().position(|it| it.id == stream.id() || it.had_handle_of(stream));
        let (entry, has_abandoned) = match index.map(|index| &known[index]) {
            Some(same) if same.id == stream.id() => (same.clone(), false),
            Some(ended) if ended.sightings.order_before(stream)? => {
                (Unregistered::new(stream, ended.instance.clone()), false)
            }
            destroyed => {
                // SAFETY: `stream` is live, and a foreign stream is never named again.
                let foreign = unsafe { cache.device().foreign_stream(stream.as_raw()) }?;
                (Unregistered::new(stream, cache.instance(&foreign)?), destroyed.is_some())
            }
        };
        let replaced = index.and_then(|index| known.remove(index));
        known.push_front(entry.clone());
        let oldest = (known.len() > MAX_KNOWN).then(|| known.pop_back());
        let has_abandoned = has_abandoned || oldest.is_some();
        drop((known, replaced, oldest));
        entry.sightings.see(stream)?;
        Ok((entry, has_abandoned))
    }

    /// Whether this stream, or an earlier one with its handle, is known.
    pub fn has_handle(&self, handle: RawStream) -> bool {
        lock(&self.0).iter().any(|it| it.instance.stream().as_raw() == handle)
    }
}

impl Unregistered {
    fn new(stream: &Stream, instance: Instance) -> Self {
        Self { id: stream.id(), instance, sightings: Sightings::new(stream.device()) }
    }

    /// Many threads' default streams have one handle at the same time.
    fn had_handle_of(&self, stream: &Stream) -> bool {
        let handle = stream.as_raw();
        handle != RawStream::PER_THREAD_DEFAULT && self.instance.stream().as_raw() == handle
    }
}
