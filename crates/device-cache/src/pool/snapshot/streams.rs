//! Numbering the streams of a snapshot.

use std::sync::Arc;

use gpu_sys::sync::Timeline;
use gpu_sys::{RawStream, StreamId};
use rustc_hash::FxHashMap;

use crate::shard::Shard;

/// The streams that a snapshot has named so far.
#[derive(Debug, Default)]
pub struct Streams {
    indices: FxHashMap<StreamId, usize>,
    handles: Vec<Option<RawStream>>,
    timelines: Vec<(Arc<Timeline>, usize)>,
}

impl Streams {
    /// The number of a stream, which is added if need be.
    pub fn index_of(&mut self, stream: &gpu_sys::Stream) -> usize {
        self.index(stream.id(), Some(stream.as_raw()))
    }

    /// It takes the shard's lock.
    pub(super) fn add_shard(&mut self, shard: &Shard) -> usize {
        let handle = shard.state.with(|state| state.lease.is_some().then_some(shard.handle));
        let index = self.index(shard.key.stream, handle);
        self.timelines.push((shard.timeline.clone(), index));
        index
    }

    /// The stream of a shard that has been added.
    pub(super) fn behind(&self, timeline: &Arc<Timeline>) -> Option<usize> {
        self.timelines.iter().find(|(known, _)| Arc::ptr_eq(known, timeline)).map(|it| it.1)
    }

    pub(super) fn listed(&self) -> Vec<vramp_snapshot::Stream> {
        let address = |handle: RawStream| handle.as_ptr().addr() as u64;
        self.handles.iter().map(|handle| vramp_snapshot::Stream::new(handle.map(address))).collect()
    }

    fn index(&mut self, id: StreamId, handle: Option<RawStream>) -> usize {
        let index = *self.indices.entry(id).or_insert(self.handles.len());
        match self.handles.get_mut(index) {
            Some(known) => *known = known.or(handle),
            None => self.handles.push(handle),
        }
        index
    }
}
