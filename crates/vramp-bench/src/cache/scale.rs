//! How vramp's costs change from a thousand live blocks to a million.

use std::time::Instant;

use anyhow::Result;
use device_cache::{ALIGNMENT, Buffer, Config, DeviceCache, Instance};
use gpu_sys::Device;

use super::figures::Scale;
use crate::sampling::{median, resident_bytes};

const COUNTS: [usize; 2] = [1_000, 1_000_000];
const REPLACEMENTS: usize = 1_000_000;
const FEW_SIZES: usize = 8;
const MANY_SIZES: usize = 128;

pub fn measure(device: &Device) -> Result<Scale> {
    let before = resident_bytes()?;
    let mut population = Population::new(device, COUNTS[1], MANY_SIZES)?;
    let many_sizes_million = population.operation_ns()?;
    let host_bytes_per_block = (resident_bytes()? - before) / COUNTS[1] as f64;
    drop(population);

    let time = |count, sizes| Population::new(device, count, sizes)?.operation_ns();
    Ok(Scale {
        few_sizes_ns: [time(COUNTS[0], FEW_SIZES)?, time(COUNTS[1], FEW_SIZES)?],
        many_sizes_ns: [time(COUNTS[0], MANY_SIZES)?, many_sizes_million],
        host_bytes_per_block,
    })
}

/// Live blocks of random sizes, in random order of address.
struct Population {
    instance: Instance,
    buffers: Vec<Buffer>,
    sizes: usize,
    random: fastrand::Rng,
    next: usize,
}

impl Population {
    fn new(device: &Device, count: usize, sizes: usize) -> Result<Self> {
        let (instance, mut random) = (
            DeviceCache::with_config(device, Config::new())?.new_instance()?,
            fastrand::Rng::with_seed(1),
        );
        let mut buffers = Vec::with_capacity(count);
        for _ in 0..count {
            buffers.push(instance.alloc(random.usize(1..=sizes) * ALIGNMENT)?);
        }
        random.shuffle(&mut buffers);
        Ok(Self { instance, buffers, sizes, random, next: 0 })
    }

    /// Replaces the blocks in turn, each by one of a new size. The handles are walked in order, so
    /// the CPU's cache misses are the allocator's and not this loop's.
    fn operation_ns(&mut self) -> Result<f64> {
        let timed = |_| {
            let start = Instant::now();
            for _ in 0..REPLACEMENTS {
                let bytes = self.random.usize(1..=self.sizes) * ALIGNMENT;
                self.buffers[self.next] = self.instance.alloc(bytes)?;
                self.next = if self.next + 1 == self.buffers.len() { 0 } else { self.next + 1 };
            }
            Ok(start.elapsed().as_nanos() as f64 / (2 * REPLACEMENTS) as f64)
        };
        Ok(median((0..5).map(timed).collect::<Result<_>>()?))
    }
}
