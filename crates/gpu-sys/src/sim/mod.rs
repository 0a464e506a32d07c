//! A simulated GPU, for testing GPU code where there is none.
//!
//! Work is queued per stream and finishes as [`Progress`] says, or when the host waits for it.
//! Whatever the timing, the simulator tracks which work is *ordered* before which, on physical
//! memory, and reports a [`Hazard`] for each access that a real GPU might get wrong. Work counts
//! as known to the host only once a query or a wait has said so; all threads share that knowledge.
//! Bytes are stored sparsely, so a large device is cheap. A graph is replayed at its recorded
//! addresses, and a call that would break a capture on a GPU breaks it here.
//!
//! ```
//! use gpu_sys::sim::{Hazard, Simulator};
//!
//! let simulator = Simulator::new();
//! let device = simulator.driver().device(0)?;
//! let (first, second) = (device.new_stream()?, device.new_stream()?);
//! let memory = device.alloc(256)?;
//! // SAFETY: the second fill races with the first, which on the simulator harms nothing.
//! unsafe {
//!     first.fill(memory.ptr(), 256, 1)?;
//!     second.fill(memory.ptr(), 256, 2)?;
//! }
//! assert!(matches!(simulator.hazards()[..], [Hazard::Race { .. }]));
//! # Ok::<(), gpu_sys::Error>(())
//! ```

mod addresses;
mod backend;
mod captures;
mod config;
mod contents;
mod faults;
mod graphs;
mod handles;
mod hazard;
mod machine;
mod memory;
mod operation;
mod order;
mod pinned;
mod pools;
mod queues;
mod shared_file;
mod sharing;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use config::{Config, Progress};
pub use faults::Fault;
pub use hazard::Hazard;

use crate::error::require;
use crate::lock::{Mutex, MutexGuard, rank};
use crate::{
    Call, Capture, CaptureMode, Device, DevicePtr, Driver, Origin, PageFeatures, Resources, Result,
    Stream,
};
use machine::Machine;

/// A simulated machine with one or more GPUs, and the controls of a test over it.
#[derive(Clone)]
pub struct Simulator {
    machine: Arc<Mutex<rank::Simulator, Machine>>,
    driver: Driver,
}

impl Default for Simulator {
    fn default() -> Self {
        Self::new()
    }
}

impl Simulator {
    /// One device of 80 GiB, whose work finishes only when told to or waited for.
    pub fn new() -> Self {
        Self::with_config(Config::new())
    }

    /// A machine as `config` describes it.
    pub fn with_config(config: Config) -> Self {
        let device_count = config.devices;
        let machine = Arc::new(Mutex::new(Machine::new(config)));
        let shared = machine.clone();
        let open = move |ordinal| Ok(Box::new(backend::SimDevice::open(&shared, ordinal)?) as _);
        Self {
            machine,
            driver: Driver::new("sim", Origin::of_new_driver(false), device_count, Box::new(open)),
        }
    }

    /// The driver of this machine.
    pub fn driver(&self) -> Driver {
        self.driver.clone()
    }

    /// Moves the host one step on, which is the unit of [`Progress::Lag`].
    pub fn tick(&self) {
        self.machine().queues.tick();
    }

    /// Finishes a stream's work and what that waits for, up to any closed gate.
    pub fn finish(&self, stream: &Stream) {
        self.machine().queues.finish_stream(stream.id().0);
    }

    /// Finishes all work, up to any closed gate.
    pub fn finish_all(&self) {
        self.machine().queues.finish_all();
    }

    /// Waits for a device as other code's `cuCtxSynchronize` would, which breaks any open capture.
    pub fn synchronize_as_foreign(&self, device: &Device) -> Result<()> {
        require(self.driver.owns(device), "the device is not this machine's")?;
        device.strict_backend()?.synchronize()
    }

    /// Begins a capture as other code would: unannounced, and telling no
    /// [`Attachment`](crate::Attachment) of its graph's launches.
    pub fn begin_foreign_capture(&self, stream: &Stream, mode: CaptureMode) -> Result<Capture> {
        require(self.driver.owns(stream.device()), "the stream is not this machine's")?;
        stream.begin_foreign_capture(mode)
    }

    /// Gives this thread a new [foreign context](crate::Device::has_foreign_context) on a device, or
    /// takes it away. Only its default streams are its own, as in a green context.
    pub fn set_foreign_context(&self, ordinal: Option<usize>) {
        static NEXT_ADDRESS: AtomicUsize = AtomicUsize::new(1 << 40);
        let (contexts, thread) =
            (&mut self.machine().foreign_contexts, std::thread::current().id());
        contexts.remove(&thread);
        contexts.extend(ordinal.map(|it| (thread, (it, NEXT_ADDRESS.fetch_add(8, Relaxed)))));
    }

    /// The features of the page that is mapped at `ptr`, if one is.
    pub fn page_features_at(&self, ptr: DevicePtr) -> Option<PageFeatures> {
        self.machine().memory.features_within(ptr..ptr + 1).next()
    }

    /// The first thousand hazards.
    pub fn hazards(&self) -> Vec<Hazard> {
        self.machine().all_hazards().first().to_vec()
    }

    /// The number of all hazards.
    pub fn hazard_count(&self) -> u64 {
        self.machine().all_hazards().count()
    }

    /// The live resources of all devices, as the driver counts them. A page is live until it is
    /// released, unmapped, and held by no descriptor or other process.
    pub fn ledger(&self) -> Resources {
        let mut machine = self.machine();
        machine.sweep_shared();
        let (streams, events) = machine.queues.live_handles();
        let (driver_pools, pool_allocations) =
            (machine.pools.pools.live.len(), machine.pools.allocations.len());
        let (pinned_allocations, registrations) = machine.pins.counts();
        let memory = machine.memory.ledger();
        let opened = &machine.sharing.opened;
        let opened_handles = opened.values().map(|(_, count)| count).sum();
        let plain_allocations = memory.plain_allocations - pool_allocations - opened.len();
        let graphs = machine.graphs.graphs.live.len() + machine.graphs.execs.live.len();
        Resources {
            streams,
            events,
            graphs,
            driver_pools,
            pool_allocations,
            plain_allocations,
            opened_handles,
            pinned_allocations,
            registrations,
            ..memory
        }
    }

    /// The most memory that was ever in use on a device, in bytes.
    pub fn peak_memory(&self, ordinal: usize) -> usize {
        self.machine().memory.peak(ordinal)
    }

    /// How often a call was made, failed ones included.
    pub fn calls(&self, call: Call) -> u64 {
        self.machine().faults.calls(call)
    }

    /// How many calls of any kind were made.
    pub fn total_calls(&self) -> u64 {
        self.machine().faults.total_calls()
    }

    /// Makes a later call fail, with no effect on the machine.
    pub fn inject(&self, fault: Fault) {
        self.machine().faults.inject(fault);
    }

    /// Withdraws all faults, and returns how many calls they have failed since the last time.
    pub fn clear_faults(&self) -> u64 {
        self.machine().faults.clear()
    }

    fn machine(&self) -> MutexGuard<'_, rank::Simulator, Machine> {
        self.machine.lock()
    }
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulator").field("ledger", &self.ledger()).finish_non_exhaustive()
    }
}
