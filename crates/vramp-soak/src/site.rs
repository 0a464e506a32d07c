//! What all threads share on one device, and the streams that check their own reads.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use device_cache::{Buffer, Config, DeviceCache, Instance, NoSpillWarning, Reuse, Strategy};
use fastrand::Rng;
use gpu_sys::{Device, DevicePtr, PlainMemory, Stream};
use ipc_memory::{AllocationService, SharedPool};
use numa_host::{Backing, PinnedCache};

use crate::refusal::Result;

pub const MIB: usize = 1 << 20;
const MAX_STREAMS: usize = 1 << 14;

pub struct Site {
    /// The cache, and a named pool of it.
    pub caches: [DeviceCache; 2],
    pub has_hidden_waits: bool,
    pub pinned: PinnedCache,
    pub services: Option<Services>,
    /// Buffers on their way to another thread.
    pub mail: Mutex<Vec<Item>>,
    counters: DevicePtr,
    streams: AtomicUsize,
}

pub struct Services {
    pub pool: SharedPool,
    pub pool_path: PathBuf,
    pub service_path: PathBuf,
    _service: AllocationService,
}

/// A stream, with the counter of the wrong words that it has read.
#[derive(Clone)]
pub struct CheckedStream {
    pub instance: Instance,
    counter: DevicePtr,
}

/// Kept apart from the site, so that they can be read after its teardown.
pub struct Counters(PlainMemory, Stream);

impl Counters {
    pub fn new(device: &Device) -> Result<Self> {
        let (memory, stream) = (device.alloc(8 * MAX_STREAMS)?, device.new_stream()?);
        // SAFETY: the memory is new, and the fill has finished before anything else uses it.
        unsafe { stream.fill(memory.ptr(), memory.size(), 0) }?;
        stream.synchronize()?;
        Ok(Self(memory, stream))
    }

    pub fn are_zero(self) -> Result<bool> {
        let mut bytes = vec![0; self.0.size()];
        self.1.device().synchronize()?;
        // SAFETY: all work has finished.
        unsafe { self.1.download(self.0.ptr(), &mut bytes) }?;
        Ok(bytes.iter().all(|&byte| byte == 0))
    }
}

impl Site {
    /// With a `folder`, it serves its memory on sockets there.
    pub fn new(
        counters: &Counters,
        folder: Option<&Path>,
        strategy: Option<Strategy>,
        random: &mut Rng,
    ) -> Result<Self> {
        let device = counters.1.device();
        // With both an old driver and hidden waits, only a trim sees that shared memory is idle.
        let may_hide_waits = folder.is_none() || device.has_device_events();
        let has_hidden_waits = random.u8(..6) == 0 && may_hide_waits;
        let may_queue_at_free = !has_hidden_waits || device.has_device_events();
        let mut config =
            || cache_config(random, strategy, may_queue_at_free).hidden_waits(has_hidden_waits);
        let cache = DeviceCache::with_config(device, config())?;
        let named = cache.create_pool("named", config())?;
        let backing = pick(random, &[Backing::Mapped, Backing::Driver]);
        let pinned = numa_host::Config::new().backing(backing).limit(8 * MIB).staging_threads(1);
        Ok(Self {
            caches: [cache, named],
            has_hidden_waits,
            pinned: PinnedCache::with_config(device, pinned)?,
            services: folder.map(|folder| Services::new(device, folder)).transpose()?,
            mail: Mutex::default(),
            counters: counters.0.ptr(),
            streams: AtomicUsize::new(0),
        })
    }

    pub fn device(&self) -> &Device {
        self.caches[0].device()
    }

    /// On a stream that the cache makes, or on one that it is given.
    pub fn new_stream(&self, random: &mut Rng) -> Result<CheckedStream> {
        let cache = &self.caches[usize::from(random.u8(..5) == 0)];
        let instance = match random.bool() {
            true => cache.new_instance()?,
            false => cache.instance(&self.device().new_stream()?)?,
        };
        let index = self.streams.fetch_add(1, Relaxed);
        assert!(index < MAX_STREAMS, "the world is too long for its counters");
        Ok(CheckedStream { instance, counter: self.counters + 8 * index as u64 })
    }
}

impl Services {
    fn new(device: &Device, folder: &Path) -> Result<Self> {
        let [pool_path, service_path] =
            ["pool", "service"].map(|name| folder.join(format!("{name}-{}", device.ordinal())));
        Ok(Self {
            pool: SharedPool::bind(&pool_path, device, sharing_config())?,
            _service: AllocationService::bind(&service_path, device, sharing_config())?,
            pool_path,
            service_path,
        })
    }
}

impl CheckedStream {
    pub fn stream(&self) -> &Stream {
        self.instance.stream()
    }

    /// Queues counting the words that do not hold `value`, so that no wait hides a race.
    ///
    /// # Safety
    /// The read must be ordered with the buffer's other work and with its free.
    pub unsafe fn check(&self, buffer: &Buffer, value: u8) -> Result {
        let (words, word) = (buffer.len() / 4, u32::from_ne_bytes([value; 4]));
        // SAFETY: passed on to the caller. Only this stream uses its counter.
        Ok(unsafe { self.stream().count_unequal_words(buffer.ptr(), words, word, self.counter) }?)
    }
}

pub fn sharing_config() -> ipc_memory::Config {
    ipc_memory::Config::new().segment_size(4 * MIB).timeout(Duration::from_millis(10))
}

pub fn pick<T: Clone>(random: &mut Rng, from: &[T]) -> T {
    from[random.usize(..from.len())].clone()
}

/// Poison and `driver-pool` queue work at a free.
fn cache_config(random: &mut Rng, strategy: Option<Strategy>, may_queue_at_free: bool) -> Config {
    use Strategy::{Binned, Direct, DriverPool, Fitted, Paged, Segments};
    let drawn =
        pick(random, &[Paged, Paged, Paged, Paged, Segments, Binned, Fitted, DriverPool, Direct]);
    let strategy = strategy.unwrap_or(drawn);
    // A limit of 48 MiB keeps a cache spilling nearly all the time.
    let (limit, spill) = pick(random, &[(192, 0), (512, 0), (4096, 0), (48, 512), (192, 64)]);
    Config::new()
        .strategy(if may_queue_at_free || strategy != DriverPool { strategy } else { Paged })
        .reuse(pick(random, &[Reuse::Finished, Reuse::Finished, Reuse::Wait, Reuse::Never]))
        .limit(limit * MIB)
        .spill(spill * MIB)
        .watcher(Arc::new(NoSpillWarning))
        .spill_idle(pick(random, &[Duration::ZERO, Duration::MAX]))
        .poison(random.u8(..8) == 0 && may_queue_at_free)
        .max_pending(pick(random, &[None, None, Some(40)]))
        .track(random.u8(..8) == 0)
        .max_wait(Duration::from_millis(200))
}

/// A buffer of one stream, in which every byte is `value`.
pub struct Item {
    pub buffer: Buffer,
    pub checked: CheckedStream,
    pub value: u8,
}
