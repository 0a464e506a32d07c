//! A device to test on, which checks for hazards and leaks at the end.

use std::fmt::Debug;
use std::sync::Mutex;
use std::time::Duration;

use gpu_sys::sim::{self, Simulator};
use gpu_sys::{Device, DevicePtr, Gate, PlainMemory, Resources, Stream};
use numa_host::{
    Allocation, Completion, Config, Error, ErrorKind, Observer, PinnedBuffer, PinnedCache,
};

pub struct Rig {
    pub device: Device,
    pub simulator: Option<Simulator>,
    baseline: Resources,
    scratch: Mutex<Vec<PlainMemory>>,
}

impl Rig {
    pub fn sim() -> Self {
        Self::sim_with(sim::Config::new())
    }

    pub fn sim_with(config: sim::Config) -> Self {
        let simulator = Simulator::with_config(config);
        Self::new(simulator.driver().device(0).unwrap(), Some(simulator))
    }

    #[cfg(feature = "cuda")]
    pub fn cuda() -> Self {
        Self::new(gpu_sys::Driver::cuda().unwrap().device(0).unwrap(), None)
    }

    fn new(device: Device, simulator: Option<Simulator>) -> Self {
        device.synchronize().unwrap();
        Self { baseline: device.resources(), device, simulator, scratch: Mutex::default() }
    }

    pub fn simulator(&self) -> &Simulator {
        self.simulator.as_ref().expect("this test needs the simulator")
    }

    pub fn cache(&self, config: Config) -> PinnedCache {
        PinnedCache::with_config(&self.device, config).unwrap()
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.device.new_stream().unwrap())
    }

    /// Device memory that holds `value`, and lives as long as the rig.
    pub fn on_device(&self, len: usize, value: u8) -> DevicePtr {
        let (memory, [stream]) = (self.device.alloc(len).unwrap(), self.streams());
        let ptr = memory.ptr();
        unsafe { stream.fill(ptr, len, value) }.and_then(|()| stream.synchronize()).unwrap();
        self.scratch.lock().unwrap().push(memory);
        ptr
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.scratch.get_mut().unwrap().clear();
        // A GPU tells of the end of another program's graph a moment late.
        eventually(|| {
            self.device.synchronize().is_ok() && self.device.resources() == self.baseline
        });
        if let Some(simulator) = &self.simulator {
            assert_eq!(simulator.hazards(), []);
            assert_eq!(simulator.ledger().total(), 0);
        }
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let pause = || std::thread::sleep(Duration::from_millis(1));
    assert!((0..5000).any(|_| holds() || (pause(), false).1), "it never came to hold");
}

pub fn hold(stream: &Stream) -> Gate {
    stream.hold(Duration::from_secs(20)).unwrap()
}

/// Runs `body`, which must wait for the held stream. The gate opens a little later.
pub fn opening<T>(gate: Gate, body: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(30));
            gate.open();
        });
        body()
    })
}

pub fn filled(cache: &PinnedCache, len: usize, value: u8) -> PinnedBuffer<u8> {
    let mut buffer = cache.alloc(len).unwrap();
    buffer.write().unwrap().fill(value);
    buffer
}

pub fn upload(buffer: &PinnedBuffer<u8>, stream: &Stream, dst: DevicePtr) -> Completion {
    unsafe { buffer.upload(stream, dst) }.unwrap()
}

pub fn download(buffer: &mut PinnedBuffer<u8>, stream: &Stream, src: DevicePtr) -> Completion {
    unsafe { buffer.download(stream, src) }.unwrap()
}

pub fn fetch(stream: &Stream, src: DevicePtr, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    unsafe { stream.download(src, &mut bytes) }.unwrap();
    bytes
}

#[track_caller]
pub fn kind<T: Debug>(outcome: Result<T, impl Into<Error> + Debug>) -> ErrorKind {
    outcome.unwrap_err().into().kind().clone()
}

/// An observer that notes all allocations, the live ones, and reports that are out of turn.
#[derive(Default)]
pub struct Ledger(Mutex<(Vec<Allocation>, Vec<Allocation>, Vec<Allocation>)>);

impl Ledger {
    /// All that was reported, once each has had exactly one free.
    #[track_caller]
    pub fn balanced(&self) -> Vec<Allocation> {
        let (all, live, wrong) = self.0.lock().unwrap().clone();
        assert_eq!((live, wrong), (vec![], vec![]));
        all
    }
}

impl Observer for Ledger {
    fn allocated(&self, allocation: &Allocation) {
        let (all, live, wrong) = &mut *self.0.lock().unwrap();
        wrong.extend(live.iter().find(|other| other.address == allocation.address));
        all.push(*allocation);
        live.push(*allocation);
    }

    fn freed(&self, allocation: &Allocation) {
        let (_, live, wrong) = &mut *self.0.lock().unwrap();
        match live.iter().position(|other| other == allocation) {
            Some(index) => drop(live.swap_remove(index)),
            None => wrong.push(*allocation),
        }
    }
}
