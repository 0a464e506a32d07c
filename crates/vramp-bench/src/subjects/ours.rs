//! vramp, through its safe Rust interface.

use anyhow::Result;
use device_cache::{Buffer, Config, DeviceCache, Instance, Stats};
use gpu_sys::Stream;

use super::Subject;

/// The settings of the C library that bear on where blocks go and when pages are released.
pub fn as_under_pytorch() -> Result<Config> {
    Ok(Config::new()
        .apply("reuse:never,hidden_waits:true,hidden_captures:true,max_wait_ms:none")?)
}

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

    pub fn stats(&self) -> Stats {
        self.cache.stats()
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

    fn trim(&self) -> Result<()> {
        Ok(self.cache.trim().map(drop)?)
    }

    fn driver_calls(&self) -> Option<u64> {
        Some(self.cache.stats().driver_calls)
    }
}
