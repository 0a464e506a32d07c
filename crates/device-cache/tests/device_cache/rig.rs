//! A device to test on, which checks for hazards and leaks at the end.

use std::time::Duration;

use device_cache::{
    Buffer, Config, DeviceCache, Error, ErrorKind, Instance, OutOfMemory, Strategy,
};
use gpu_sys::sim::{self, Simulator};
use gpu_sys::{Device, Gate, Resources};

pub const STRATEGIES: [Strategy; 6] = [
    Strategy::Paged,
    Strategy::Segments,
    Strategy::Binned,
    Strategy::Fitted,
    Strategy::DriverPool,
    Strategy::Direct,
];

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub struct Rig {
    pub device: Device,
    simulator: Option<Simulator>,
    baseline: Resources,
}

impl Rig {
    pub fn sim() -> Self {
        Self::sim_with(sim::Config::new())
    }

    pub fn sim_with(config: sim::Config) -> Self {
        let simulator = Simulator::with_config(config);
        let device = simulator.driver().device(0).unwrap();
        Self { device, simulator: Some(simulator), baseline: Resources::default() }
    }

    #[cfg(feature = "cuda")]
    pub fn cuda() -> Self {
        let device = gpu_sys::Driver::cuda().unwrap().device(0).unwrap();
        device.synchronize().unwrap();
        Self { baseline: device.resources(), device, simulator: None }
    }

    pub fn is_simulated(&self) -> bool {
        self.simulator.is_some()
    }

    /// How often the simulator has seen these calls. A GPU does not say, and gives zero.
    pub fn calls(&self, calls: &[gpu_sys::Call]) -> u64 {
        self.simulator
            .iter()
            .flat_map(|simulator| calls.iter().map(|&call| simulator.calls(call)))
            .sum()
    }

    pub fn simulator(&self) -> &Simulator {
        self.simulator.as_ref().expect("this test needs the simulator")
    }

    /// A cache, and instances on `N` new streams.
    pub fn cache<const N: usize>(&self, config: Config) -> (DeviceCache, [Instance; N]) {
        let cache = DeviceCache::with_config(&self.device, config).unwrap();
        let instances = std::array::from_fn(|_| cache.new_instance().unwrap());
        (cache, instances)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.device.synchronize().unwrap();
        assert_eq!(self.device.resources(), self.baseline);
        if let Some(simulator) = &self.simulator {
            assert_eq!(simulator.hazards(), []);
            assert_eq!(simulator.ledger().total(), 0);
        }
    }
}

pub const HOST_WAITS: &[gpu_sys::Call] = {
    use gpu_sys::Call::*;
    &[SynchronizeDevice, SynchronizeStream, SynchronizeEvent, Free]
};

pub fn limited(bytes: usize) -> Config {
    Config::new().limit(bytes)
}

pub fn hold(instance: &Instance) -> Gate {
    instance.stream().hold(Duration::from_secs(20)).unwrap()
}

pub fn filled(instance: &Instance, len: usize, value: u8) -> Buffer {
    let mut buffer = instance.alloc(len).unwrap();
    buffer.fill(value).unwrap();
    buffer
}

/// Queues `other`'s stream to write the buffer, and declares that.
pub fn write_on(other: &Instance, buffer: &mut Buffer, value: u8) {
    other.stream().wait_stream(buffer.stream()).unwrap();
    buffer.record_use(other).unwrap();
    unsafe { other.stream().fill(buffer.ptr(), buffer.len(), value) }.unwrap();
}

/// Checks both ends of the buffer, and a byte of each MiB.
#[track_caller]
pub fn assert_holds(buffer: &Buffer, value: u8) {
    for offset in (0..buffer.len()).step_by(MIB).chain(buffer.len().checked_sub(1)) {
        let mut byte = [0];
        buffer.download(offset, &mut byte).unwrap();
        assert_eq!(byte, [value], "at offset {offset} of {buffer:?}");
    }
}

#[track_caller]
pub fn refusal(outcome: Result<Buffer, Error>) -> OutOfMemory {
    match outcome.map_err(Error::into_kind) {
        Err(ErrorKind::OutOfMemory(report)) => report,
        other => panic!("expected out of memory, got {other:?}"),
    }
}

/// Allocates `count` buffers, each filled with its index, and drops every second one.
pub fn every_second(instance: &Instance, count: usize, len: usize) -> Vec<(Buffer, u8)> {
    let all: Vec<_> = (0..count as u8).map(|index| (filled(instance, len, index), index)).collect();
    all.into_iter().skip(1).step_by(2).collect()
}
