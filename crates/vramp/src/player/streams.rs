//! The streams of a replay, and the captures that they are in.

use std::collections::BTreeMap;

use device_cache::{DeviceCache, Instance};
use graph_pool::{Capture, Graph, GraphPool};

use super::Fault;

pub struct Streams {
    /// By the index of their pool, each with the stream that began it.
    captures: BTreeMap<usize, (Capture, Instance)>,
    /// Each with the pool of the capture that it is in.
    instances: Vec<(Instance, Option<usize>)>,
    /// The streams that are in each of those captures.
    joined: BTreeMap<usize, Vec<usize>>,
    cache: DeviceCache,
}

impl Streams {
    pub fn new(cache: DeviceCache) -> Self {
        Self { captures: BTreeMap::new(), instances: Vec::new(), joined: BTreeMap::new(), cache }
    }

    pub fn grow_to(&mut self, count: usize) -> Result<(), Fault> {
        while self.instances.len() < count {
            self.instances.push((self.cache.new_instance()?, None));
        }
        Ok(())
    }

    pub fn instance(&self, stream: usize) -> &Instance {
        &self.instances[stream].0
    }

    /// The driver's handle of each, as a snapshot has them.
    pub fn handles(&self) -> impl Iterator<Item = u64> {
        self.instances.iter().map(|(instance, _)| instance.stream().as_raw().as_ptr().addr() as u64)
    }

    pub fn capture_of(&self, stream: usize) -> Option<usize> {
        self.instances[stream].1
    }

    pub fn is_capturing_into(&self, pool: usize) -> bool {
        self.captures.contains_key(&pool)
    }

    pub fn synchronize(&self, stream: usize) -> Result<(), Fault> {
        match self.capture_of(stream) {
            Some(_) => Err(Fault::Impossible("the host cannot wait for a captured stream")),
            None => Ok(self.instance(stream).stream().synchronize()?),
        }
    }

    pub fn wait(&mut self, stream: usize, on: usize) -> Result<(), Fault> {
        if let Some(pool) = self.capture_of(stream).or(self.capture_of(on)) {
            self.join(on, pool)?;
            self.enter(stream, pool)?;
        }
        Ok(self.instance(stream).wait_for(self.instance(on))?)
    }

    /// Where `stream` allocates from a pool that is being captured into.
    pub fn captured(&mut self, stream: usize, pool: usize) -> Result<&Instance, Fault> {
        if self.capture_of(stream).is_some_and(|other| other != pool) {
            return Ok(&self.captures[&pool].1);
        }
        self.join(stream, pool).map(|()| self.instance(stream))
    }

    /// A recorder does not see the driver calls by which a stream may have joined.
    fn join(&mut self, stream: usize, pool: usize) -> Result<(), Fault> {
        if self.enter(stream, pool)? {
            self.instance(stream).wait_for(&self.captures[&pool].1)?;
        }
        Ok(())
    }

    /// Says whether the stream is new in the capture.
    fn enter(&mut self, stream: usize, pool: usize) -> Result<bool, Fault> {
        match self.instances[stream].1.replace(pool) {
            Some(other) if other != pool => {
                Err(Fault::Impossible("a stream would be in two captures at once"))
            }
            Some(_) => Ok(false),
            None => {
                self.joined.entry(pool).or_default().push(stream);
                Ok(true)
            }
        }
    }

    /// The C library can serve one capture from several pools. Each further one gets a spare stream.
    pub fn begin(&mut self, stream: usize, pool: usize, memory: &GraphPool) -> Result<(), Fault> {
        let origin = match self.capture_of(stream) {
            Some(_) => self.cache.new_instance()?,
            None => self.enter(stream, pool).map(|_| self.instance(stream).clone())?,
        };
        self.captures.insert(pool, (memory.capture(&origin)?, origin));
        Ok(())
    }

    pub fn end(&mut self, pool: usize) -> Result<Graph, Fault> {
        let (capture, origin) = self.captures.remove(&pool).expect("the reader pairs captures");
        for stream in self.joined.remove(&pool).unwrap_or_default() {
            self.instances[stream].1 = None;
            origin.wait_for(self.instance(stream))?;
        }
        Ok(capture.finish()?)
    }

    pub fn discard_captures(&mut self) {
        self.captures.clear();
    }
}
