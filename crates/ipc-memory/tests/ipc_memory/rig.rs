//! A device to test on, which checks for hazards and leaks at the end.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use device_cache::{Buffer, DeviceCache, Instance};
use gpu_sys::sim::{self, Progress, Simulator};
use gpu_sys::{Device, Gate, Resources};
use ipc_memory::{Config, ErrorKind, Importer, Result, SharedPool, Ticket};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
/// What has not happened by then is taken to hang.
pub const LONG: Duration = Duration::from_secs(20);
/// A GPU's driver keeps this much for itself at most, such as for kernels that it has loaded.
const DRIVERS_OWN: usize = 48 * MIB;

pub struct Rig {
    pub device: Device,
    pub simulator: Option<Simulator>,
    /// The test that a peer process runs, in order to get here.
    pub test: String,
    folder: tempfile::TempDir,
    baseline: (Resources, usize),
}

impl Rig {
    pub fn sim() -> Self {
        Self::new(|| {
            let simulator =
                Simulator::with_config(sim::Config::new().progress(Progress::Seeded(1)));
            (simulator.driver().device(0).unwrap(), Some(simulator))
        })
    }

    /// As `sim`, like a driver before CUDA 12.5.
    pub fn without_device_events() -> Self {
        Self::new(|| {
            let config = sim::Config::new().progress(Progress::Seeded(1)).device_events(false);
            let simulator = Simulator::with_config(config);
            (simulator.driver().device(0).unwrap(), Some(simulator))
        })
    }

    /// As `sim`, with work that finishes only when told to or waited for.
    pub fn with_manual_progress() -> Self {
        Self::new(|| {
            let simulator = Simulator::new();
            (simulator.driver().device(0).unwrap(), Some(simulator))
        })
    }

    #[cfg(feature = "cuda")]
    pub fn cuda() -> Self {
        Self::new(|| (gpu_sys::Driver::cuda().unwrap().device(0).unwrap(), None))
    }

    fn new(open: fn() -> (Device, Option<Simulator>)) -> Self {
        crate::peer::serve_if_peer(|| open().0);
        let (device, simulator) = open();
        device.synchronize().unwrap();
        let baseline = (device.resources(), device.memory_info().unwrap().free);
        // The test harness names each test's thread after the test.
        let test = std::thread::current().name().unwrap().to_owned();
        Self { device, simulator, test, folder: tempfile::tempdir().unwrap(), baseline }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn instance(&self) -> Instance {
        instance_on(&self.device)
    }

    pub fn pool(&self, config: Config) -> SharedPool {
        SharedPool::bind(self.path("pool"), &self.device, config).unwrap()
    }

    pub fn importer(&self, config: Config) -> Importer {
        Importer::connect(self.path("pool"), &self.device, config).unwrap()
    }

    /// Waits until no shared memory is left, with no call that would collect any.
    #[track_caller]
    pub fn assert_memory_returns(&self) {
        let slack = if self.simulator.is_some() { 0 } else { DRIVERS_OWN };
        eventually(|| {
            let (held, free) = (self.device.resources(), self.device.memory_info().unwrap().free);
            (held.pages, held.mappings) == (self.baseline.0.pages, self.baseline.0.mappings)
                && free + slack >= self.baseline.1
        });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        eventually(|| {
            self.device.synchronize().unwrap();
            self.device.resources() == self.baseline.0
                && self.simulator.iter().all(|it| it.ledger().total() == 0)
        });
        self.assert_memory_returns();
        self.simulator.iter().for_each(|simulator| assert_eq!(simulator.hazards(), []));
    }
}

pub fn instance_on(device: &Device) -> Instance {
    DeviceCache::with_config(device, device_cache::Config::new()).unwrap().new_instance().unwrap()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Long enough for what should not happen to show.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}

pub fn hasty() -> Config {
    Config::new().timeout(Duration::from_millis(500))
}

pub fn hold(instance: &Instance) -> Gate {
    instance.stream().hold(LONG).unwrap()
}

#[track_caller]
pub fn refusal<T: std::fmt::Debug>(outcome: Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind().clone()
}

/// Queues setting both ends of the buffer, which keeps a long one cheap on the simulator.
pub fn mark(buffer: &mut Buffer, value: u8) -> Result<()> {
    let len = buffer.len().min(4 * KIB);
    let mut starts = [buffer.ptr(), buffer.ptr() + (buffer.len() - len) as u64].into_iter();
    Ok(starts.try_for_each(|ptr| unsafe { buffer.stream().fill(ptr, len, value) })?)
}

/// The first byte and the last.
pub fn ends(buffer: &Buffer) -> [u8; 2] {
    [0, buffer.len() - 1].map(|offset| {
        let mut byte = [0];
        buffer.download(offset, &mut byte).unwrap();
        byte[0]
    })
}

pub fn marked(pool: &SharedPool, instance: &Instance, len: usize, value: u8) -> Buffer {
    let mut buffer = pool.alloc(instance, len).unwrap();
    mark(&mut buffer, value).map(|()| buffer).unwrap()
}

pub fn ticket_for(pool: &SharedPool, instance: &Instance, len: usize, value: u8) -> Ticket {
    pool.share(marked(pool, instance, len, value)).unwrap().ticket().unwrap()
}
