//! Numbering the streams of a snapshot.

use std::sync::Arc;

use gpu_sys::{RawStream, StreamId};
use rustc_hash::FxHashMap;

use crate::shard::Shard;
use crate::timeline::Timeline;

#[derive(Default)]
pub(crate) struct Streams {
    indices: FxHashMap<StreamId, usize>,
    handles: Vec<Option<RawStream>>,
    timelines: Vec<(Arc<Timeline>, usize)>,
}

impl Streams {
    pub fn index_of(&mut self, stream: &gpu_sys::Stream) -> usize {
        self.index(stream.id(), Some(stream.as_raw()))
    }

    /// It takes the shard's lock.
    pub fn add_shard(&mut self, shard: &Shard) -> usize {
        let handle = shard.state.with(|state| Some(state.lease.as_ref()?.stream.as_raw()));
        let index = self.index(shard.key.0, handle);
        self.timelines.push((shard.timeline.clone(), index));
        index
    }

    /// The stream of a shard that has been added.
    pub fn behind(&self, timeline: &Arc<Timeline>) -> Option<usize> {
        self.timelines.iter().find(|(known, _)| Arc::ptr_eq(known, timeline)).map(|it| it.1)
    }

    pub(super) fn listed(&self) -> Vec<super::Stream> {
        let address = |handle: RawStream| handle.as_ptr().addr() as u64;
        self.handles.iter().map(|handle| super::Stream::new(handle.map(address))).collect()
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
