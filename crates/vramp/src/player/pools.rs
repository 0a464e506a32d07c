//! The pools of a replay, and their figures taken together.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use device_cache::snapshot::Snapshot;
use device_cache::{Buffer, Config, DeviceCache, Instance};
use graph_pool::{Graph, GraphPool};

use super::Fault;
use super::streams::Streams;

/// A trace does not say when a graph is dropped, and a long one must not pile them up.
const KEPT_GRAPHS: usize = 256;

pub struct Pools {
    /// By the reader's index, which is 0 for the cache itself.
    others: BTreeMap<usize, Pool>,
    cache: DeviceCache,
    config: Config,
    /// What the live buffers of all pools occupy.
    allocated: u64,
    /// The peaks while there were other pools, and the counts of those that are closed.
    totals: Totals,
}

enum Pool {
    Named { cache: DeviceCache, instances: BTreeMap<usize, Instance> },
    ForGraphs { memory: GraphPool, graphs: VecDeque<Graph> },
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub peak: Usage,
    pub peak_spilled: u64,
    pub driver_calls: u64,
    pub pages_moved: u64,
}

impl Pools {
    pub fn new(cache: DeviceCache, config: Config) -> Self {
        Self { others: BTreeMap::new(), cache, config, allocated: 0, totals: Totals::default() }
    }

    pub fn is_for_graphs(&self, pool: usize) -> bool {
        matches!(self.others.get(&pool), Some(Pool::ForGraphs { .. }))
    }

    /// The cache, or a named pool.
    pub fn general(&self, pool: usize) -> &DeviceCache {
        match self.others.get(&pool) {
            Some(Pool::Named { cache, .. }) => cache,
            _ => &self.cache,
        }
    }

    pub fn open_named(
        &mut self,
        pool: usize,
        name: Option<&str>,
        is_region: bool,
    ) -> Result<(), Fault> {
        let mut name = name.unwrap_or_default().to_owned();
        while self.cache.find_pool(&name).is_some() {
            name += &format!(" #{pool}");
        }
        let cache = match is_region {
            true => self.cache.create_region(&name),
            false => self.cache.create_pool(&name, self.config.clone()),
        }?;
        self.others.insert(pool, Pool::Named { cache, instances: BTreeMap::new() });
        Ok(())
    }

    pub fn open_for_graphs(&mut self, pool: usize, parent: usize) -> Result<(), Fault> {
        let memory = GraphPool::new(self.general(parent))?;
        self.others.insert(pool, Pool::ForGraphs { memory, graphs: VecDeque::new() });
        Ok(())
    }

    pub fn close(&mut self, pool: usize) {
        self.others.remove(&pool).inspect(|pool| self.totals.count(pool));
    }

    pub fn trim(&self, pool: usize) -> Result<(), Fault> {
        match self.others.get(&pool) {
            None => self.cache.trim()?,
            Some(Pool::Named { cache, .. }) => cache.trim()?,
            Some(Pool::ForGraphs { memory, .. }) => memory.trim()?,
        };
        Ok(())
    }

    pub fn begin_capture(
        &self,
        pool: usize,
        streams: &mut Streams,
        on: usize,
    ) -> Result<(), Fault> {
        match self.others.get(&pool) {
            Some(Pool::ForGraphs { memory, .. }) => streams.begin(on, pool, memory),
            _ => Err(Fault::Impossible("the pool is not private")),
        }
    }

    pub fn end_capture(&mut self, pool: usize, streams: &mut Streams) -> Result<(), Fault> {
        let graph = streams.end(pool)?;
        if let Some(Pool::ForGraphs { graphs, .. }) = self.others.get_mut(&pool) {
            graphs.truncate(KEPT_GRAPHS - 1);
            graphs.push_front(graph);
        }
        Ok(())
    }

    pub fn alloc(
        &mut self,
        pool: usize,
        streams: &mut Streams,
        stream: usize,
        len: usize,
    ) -> Result<Buffer, Fault> {
        let is_captured = streams.capture_of(stream).is_some();
        let outside_graphs = |instance: &Instance| match is_captured {
            true => graph_pool::persistent(|| instance.alloc(len)),
            false => instance.alloc(len),
        };
        let buffer = match self.others.get_mut(&pool) {
            None => outside_graphs(streams.instance(stream)),
            Some(Pool::Named { cache, instances }) => {
                outside_graphs(match instances.entry(stream) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(cache.instance(streams.instance(stream).stream())?)
                    }
                })
            }
            Some(Pool::ForGraphs { .. }) if streams.is_capturing_into(pool) => {
                streams.captured(stream, pool)?.alloc(len)
            }
            // A block of a restored layout. Only a capture can allocate from such a pool.
            Some(Pool::ForGraphs { memory, .. }) => {
                streams.begin(stream, pool, memory)?;
                let buffer = streams.captured(stream, pool)?.alloc(len);
                streams.end(pool)?;
                buffer
            }
        };
        self.allocated += buffer.as_ref().map_or(0, Buffer::capacity) as u64;
        self.note_peak();
        Ok(buffer?)
    }

    /// Each pool knows its own peak, but theirs need not fall together.
    pub fn note_peak(&mut self) {
        if !self.others.is_empty() {
            // Sleeping blocks occupy nothing.
            let reserved = self.reserved();
            let held = reserved + self.cache.spilled_by_all_pools() as u64;
            let now = Usage { allocated: self.allocated.min(held), reserved };
            self.totals.peak = self.totals.peak.max(now);
        }
    }

    pub fn count_free(&mut self, buffer: &Buffer) {
        self.allocated -= buffer.capacity() as u64;
    }

    pub fn reserved(&self) -> u64 {
        self.cache.reserved_by_all_pools() as u64
    }

    pub fn snapshot(&self) -> device_cache::Result<Snapshot> {
        self.cache.snapshot()
    }

    pub fn totals(&self) -> Totals {
        let peak_spilled = self.cache.peak_spilled_by_all_pools() as u64;
        let mut totals = Totals { peak_spilled, ..self.totals };
        totals.count_cache(&self.cache);
        self.others.values().for_each(|pool| totals.count(pool));
        totals
    }
}

impl Usage {
    fn max(self, other: Self) -> Self {
        Self {
            allocated: self.allocated.max(other.allocated),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

impl Totals {
    fn count(&mut self, pool: &Pool) {
        match pool {
            Pool::Named { cache, .. } => self.count_cache(cache),
            Pool::ForGraphs { memory, .. } => self.driver_calls += memory.stats().driver_calls,
        }
    }

    fn count_cache(&mut self, cache: &DeviceCache) {
        let stats = cache.stats();
        let (allocated, reserved) = (stats.peak_allocated_bytes, stats.peak_reserved_bytes);
        self.peak = self.peak.max(Usage { allocated: allocated as u64, reserved: reserved as u64 });
        self.driver_calls += stats.driver_calls;
        self.pages_moved += stats.pages_moved;
    }
}
