//! Finding out whether a cycle of creating and destroying something leaks.
//!
//! Drivers and allocators take some resources once and keep them. So a check warms up before its
//! baseline, and calls growth a leak only if it goes on: in at least three quarters of the run.
//!
//! ```
//! # #[cfg(feature = "sim")]
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use gpu_sys::leak_check::{LeakCheck, Measure};
//!
//! let device = gpu_sys::sim::Simulator::new().driver().device(0)?;
//! let report = LeakCheck::new().cycles(20).run(&device, || {
//!     std::mem::forget(device.alloc(1024)?);
//!     Ok::<(), gpu_sys::Error>(())
//! })?;
//! let leak = report.leaks().find(|growth| growth.measure == Measure::DeviceBytes);
//! assert_eq!(leak.map(|growth| growth.per_cycle), Some(1024.0));
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sim"))]
//! # fn main() {}
//! ```

mod maps;

use std::time::{Duration, Instant};

use crate::Device;

const QUARTERS: usize = 4;
/// How long threads and peers get to finish letting go, before growth is believed.
const SETTLING: Duration = Duration::from_millis(250);

/// What a check watches. All of it is of the whole process, so nothing else may run meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Measure {
    /// Device memory in use, by this process or any other.
    DeviceBytes,
    /// Ranges of host memory that this crate has pinned. What other code allocates pinned counts as
    /// mappings.
    PinnedRanges,
    /// All else that this crate holds of the driver: streams, events, graphs, pages and so on.
    DriverObjects,
    /// Open file descriptors.
    Descriptors,
    /// Mappings in the address space, but for the C library's heaps and thread stacks.
    Mappings,
    /// Their bytes, since adjacent mappings merge.
    MappedBytes,
    /// Threads.
    Threads,
}

impl Measure {
    const ALL: [Self; 7] = {
        use Measure::*;
        [DeviceBytes, PinnedRanges, DriverObjects, Descriptors, Mappings, MappedBytes, Threads]
    };

    /// Its name in snake case, such as `device_bytes`.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeviceBytes => "device_bytes",
            Self::PinnedRanges => "pinned_ranges",
            Self::DriverObjects => "driver_objects",
            Self::Descriptors => "descriptors",
            Self::Mappings => "mappings",
            Self::MappedBytes => "mapped_bytes",
            Self::Threads => "threads",
        }
    }
}

/// How one measure changed after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Growth {
    /// What was measured.
    pub measure: Measure,
    /// Its value after the warm-up.
    pub baseline: u64,
    /// Its value after the last cycle.
    pub last: u64,
    /// The difference, divided by the cycles.
    pub per_cycle: f64,
    /// Whether it kept growing. If not, any difference is one-time growth.
    pub is_leak: bool,
}

/// The result of a check.
#[derive(Clone, Debug, PartialEq)]
pub struct Report(Vec<Growth>);

impl Report {
    /// Every measure's change.
    pub fn growth(&self) -> &[Growth] {
        &self.0
    }

    /// The measures that kept growing.
    pub fn leaks(&self) -> impl Iterator<Item = &Growth> {
        self.0.iter().filter(|growth| growth.is_leak)
    }

    /// Whether any did.
    pub fn has_leak(&self) -> bool {
        self.leaks().next().is_some()
    }
}

/// Why a check gave no report.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error<E> {
    /// Growth cannot be told from a leak in so few cycles.
    #[error("a leak check needs at least {QUARTERS} cycles")]
    TooFewCycles,
    /// The cycle failed.
    #[error("a cycle failed: {0}")]
    Cycle(E),
    /// The device could not be measured.
    #[error(transparent)]
    Driver(#[from] crate::Error),
    /// The process could not be measured.
    #[error("cannot read /proc/self: {0}")]
    Process(#[from] std::io::Error),
}

/// The settings of a check.
#[derive(Clone, Debug)]
#[must_use]
pub struct LeakCheck {
    warm_up: usize,
    cycles: usize,
}

type Sample = [u64; Measure::ALL.len()];

impl Default for LeakCheck {
    fn default() -> Self {
        Self::new()
    }
}

impl LeakCheck {
    /// Ten cycles to warm up, and a hundred to measure.
    pub fn new() -> Self {
        Self { warm_up: 10, cycles: 100 }
    }

    /// How many cycles run before the baseline.
    pub fn warm_up(self, warm_up: usize) -> Self {
        Self { warm_up, ..self }
    }

    /// How many cycles run after it, at least four. A leak shows if it recurs in a quarter of them.
    pub fn cycles(self, cycles: usize) -> Self {
        Self { cycles, ..self }
    }

    /// Runs the cycles. Before each measurement it [synchronises](Device::synchronize) the device,
    /// which makes the deferred releases.
    pub fn run<E>(
        &self,
        device: &Device,
        mut cycle: impl FnMut() -> Result<(), E>,
    ) -> Result<Report, Error<E>> {
        if self.cycles < QUARTERS {
            return Err(Error::TooFewCycles);
        }
        let mut repeat = |count| (0..count).try_for_each(|_| cycle()).map_err(Error::Cycle);
        repeat(self.warm_up)?;
        let mut samples = vec![settled(device, &[0; Measure::ALL.len()])?];
        for quarter in 0..QUARTERS {
            repeat((self.cycles + quarter) / QUARTERS)?;
            samples.push(settled(device, &samples[quarter])?);
        }
        let growth = |(index, measure)| {
            let values: Vec<u64> = samples.iter().map(|sample: &Sample| sample[index]).collect();
            let (baseline, last) = (values[0], values[QUARTERS]);
            let rises = values.windows(2).filter(|pair| pair[1] > pair[0]).count();
            let per_cycle = (last as f64 - baseline as f64) / self.cycles as f64;
            Growth {
                measure,
                baseline,
                last,
                per_cycle,
                is_leak: rises >= QUARTERS - 1 && last > baseline,
            }
        };
        Ok(Report(Measure::ALL.into_iter().enumerate().map(growth).collect()))
    }
}

/// The lowest values, once none is above `before` or the time is up.
fn settled<E>(device: &Device, before: &Sample) -> Result<Sample, Error<E>> {
    let (start, mut lowest) = (Instant::now(), sample(device)?);
    while lowest.iter().zip(before).any(|(now, before)| now > before) && start.elapsed() < SETTLING
    {
        std::thread::sleep(Duration::from_millis(5));
        lowest.iter_mut().zip(sample(device)?).for_each(|(lowest, now)| *lowest = now.min(*lowest));
    }
    Ok(lowest)
}

fn sample<E>(device: &Device) -> Result<Sample, Error<E>> {
    device.synchronize()?;
    let (memory, resources) = (device.memory_info()?, device.resources());
    let pinned = resources.pinned_allocations + resources.registrations;
    let entries = |folder| std::fs::read_dir(folder).map(Iterator::count);
    let (descriptors, threads) = (entries("/proc/self/fd")?, entries("/proc/self/task")?);
    let lens = maps::lens(&String::from_utf8_lossy(&std::fs::read("/proc/self/maps")?));
    let value = |measure| match measure {
        Measure::DeviceBytes => memory.total - memory.free,
        Measure::PinnedRanges => pinned,
        Measure::DriverObjects => resources.total() - pinned,
        Measure::Descriptors => descriptors,
        Measure::Mappings => lens.len(),
        Measure::MappedBytes => lens.iter().sum(),
        Measure::Threads => threads,
    };
    Ok(Measure::ALL.map(|measure| value(measure) as u64))
}
