//! One cache for each node.

use std::collections::BTreeMap;

use gpu_sys::Device;
use gpu_sys::lock::{Mutex, rank};

use crate::error::check_not_forked;
use crate::{Config, ErrorKind, Host, PinnedCache, Placement, Result};

/// A [`PinnedCache`] for each NUMA node, made on first use and shared by the GPUs of that node.
#[derive(Debug)]
pub struct NodeCaches {
    /// It tells the driver and the process.
    first_device: Device,
    host: Host,
    config: Config,
    /// `None` serves the GPUs whose node is unknown.
    caches: Mutex<rank::NodeCaches, BTreeMap<Option<u32>, PinnedCache>>,
}

impl NodeCaches {
    /// Each cache gets `config`, with the placement of its node. A limit holds for each by itself.
    /// `device` is any one of the driver whose devices will ask.
    pub fn new(device: &Device, config: Config) -> Result<Self> {
        let host = config.host.clone().map_or_else(Host::new, Ok)?;
        let config = config.host(host.clone());
        Ok(Self { first_device: device.clone(), host, config, caches: Mutex::default() })
    }

    /// The cache of the node with memory that is nearest `device`.
    pub fn near(&self, device: &Device) -> Result<PinnedCache> {
        if !device.shares_driver_with(&self.first_device) {
            return Err(ErrorKind::WrongDriver.into());
        }
        let topology = self.host.topology();
        self.cache(device, topology.memory_near(topology.node_of_gpu(device)))
    }

    /// The cache of this node.
    pub fn on_node(&self, node: u32) -> Result<PinnedCache> {
        self.cache(&self.first_device, Some(node))
    }

    /// The caches made so far, for statistics and trims.
    pub fn all(&self) -> Vec<PinnedCache> {
        match self.first_device.origin().is_forked() {
            true => Vec::new(),
            false => self.caches.lock().values().cloned().collect(),
        }
    }

    fn cache(&self, device: &Device, node: Option<u32>) -> Result<PinnedCache> {
        check_not_forked(device.origin())?;
        let mut caches = self.caches.lock();
        if let Some(cache) = caches.get(&node) {
            return Ok(cache.clone());
        }
        let config =
            self.config.clone().placement(node.map_or(Placement::NearDevice, Placement::Node));
        let cache = PinnedCache::with_config(device, config)?;
        Ok(caches.entry(node).or_insert(cache).clone())
    }
}

impl Drop for NodeCaches {
    fn drop(&mut self) {
        if self.first_device.origin().is_forked() {
            // Another thread may have been changing them.
            std::mem::forget(std::mem::take(&mut self.caches));
        }
    }
}
