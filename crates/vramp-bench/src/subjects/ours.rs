//! vramp with default settings, through its safe Rust interface.

use anyhow::Result;
use device_cache::{Buffer, DeviceCache, Instance};
use gpu_sys::Stream;

use super::Subject;

pub struct Ours {
    streams: Vec<Stream>,
    cache: DeviceCache,
    instances: Vec<Instance>,
}

impl Ours {
    pub fn new(streams: Vec<Stream>) -> Self {
        Self { cache: DeviceCache::new(streams[0].device()), streams, instances: Vec::new() }
    }
}

impl Subject for Ours {
    type Block = Buffer;

    fn reset(&mut self, _pool_bytes: usize) -> Result<()> {
        self.instances.clear();
        self.cache = DeviceCache::new(self.streams[0].device());
        self.cache.device().synchronize()?;
        for stream in &self.streams {
            self.instances.push(self.cache.instance(stream)?);
        }
        Ok(())
    }

    #[inline]
    fn alloc(&self, bytes: usize, stream: usize) -> Option<Buffer> {
        self.instances[stream].alloc(bytes).ok()
    }

    #[inline]
    fn free(&self, block: Buffer, _bytes: usize, _stream: usize) {
        drop(block);
    }

    fn driver_calls(&self) -> Option<u64> {
        Some(self.cache.stats().driver_calls)
    }
}
