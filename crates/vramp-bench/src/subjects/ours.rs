//! vramp, through its safe Rust interface.

use anyhow::Result;
use device_cache::{Buffer, Config, DeviceCache, Instance};
use gpu_sys::Stream;

use super::Subject;

pub struct Ours {
    streams: Vec<Stream>,
    config: Config,
    cache: DeviceCache,
    instances: Vec<Instance>,
}

impl Ours {
    pub fn new(streams: Vec<Stream>, config: Config) -> Result<Self> {
        let cache = DeviceCache::with_config(streams[0].device(), config.clone())?;
        Ok(Self { cache, config, streams, instances: Vec::new() })
    }
}

impl Subject for Ours {
    type Block = Buffer;

    fn ptr(block: &Buffer) -> u64 {
        block.ptr()
    }

    fn reset(&mut self, _pool_bytes: usize) -> Result<()> {
        self.instances.clear();
        self.cache = DeviceCache::with_config(self.streams[0].device(), self.config.clone())?;
        self.cache.device().synchronize()?;
        for stream in &self.streams {
            self.instances.push(self.cache.instance(stream)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn alloc(&self, bytes: usize, stream: usize) -> Option<Buffer> {
        self.instances[stream].alloc(bytes).ok()
    }

    #[inline(always)]
    fn free(&self, block: Buffer, _bytes: usize, _stream: usize) {
        drop(block);
    }

    fn driver_calls(&self) -> Option<u64> {
        Some(self.cache.stats().driver_calls)
    }
}
