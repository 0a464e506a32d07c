//! The few streams that get a colour of their own, and a lane for the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use vramp_trace::Region;

const OWN_LANES: usize = 7;

pub struct Lanes {
    /// The last is for memory that no stream holds.
    pub names: Vec<String>,
    /// By the index of the stream.
    pub of_stream: Vec<usize>,
}

/// The lanes by one allocator's numbers for its streams.
pub struct StreamLanes {
    by_id: HashMap<u64, usize>,
    pub count: usize,
}

impl Lanes {
    /// The streams with the most `weights` get their own.
    pub fn new(ids: &[u64], weights: &[u64]) -> Self {
        let mut order: Vec<_> = (0..ids.len()).collect();
        order.sort_by_key(|&stream| Reverse(weights.get(stream)));
        order.truncate(OWN_LANES);
        order.sort_by_key(|&stream| ids[stream]);
        let name = |&stream: &usize| match ids[stream] {
            id @ 0..0x10000 => format!("stream {id}"),
            handle => format!("stream {handle:#x}"),
        };
        let rest = ["other streams", "no stream"].map(String::from);
        let lane = |stream| order.iter().position(|&it| it == stream).unwrap_or(order.len());
        Self {
            names: order.iter().map(name).chain(rest).collect(),
            of_stream: (0..ids.len()).map(lane).collect(),
        }
    }

    pub fn of_regions(regions: &[Region]) -> (Self, StreamLanes) {
        let mut held = BTreeMap::<_, u64>::new();
        for span in regions.iter().flat_map(|region| &region.spans) {
            span.stream.inspect(|&id| *held.entry(id).or_default() += span.size);
        }
        let (ids, weights): (Vec<_>, Vec<_>) = held.into_iter().unzip();
        let lanes = Self::new(&ids, &weights);
        let streams = lanes.by_ids(ids);
        (lanes, streams)
    }

    /// `ids` are in the order of the streams' indices.
    pub fn by_ids(&self, ids: impl IntoIterator<Item = u64>) -> StreamLanes {
        let by_id = ids.into_iter().zip(self.of_stream.iter().copied()).collect();
        StreamLanes { by_id, count: self.names.len() }
    }
}

impl StreamLanes {
    pub fn lane(&self, id: Option<u64>) -> usize {
        id.map_or(self.count - 1, |id| self.by_id.get(&id).copied().unwrap_or(self.count - 2))
    }
}
