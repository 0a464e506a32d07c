//! What kind of machine to simulate.

use std::collections::BTreeMap;

use crate::PageFeatures;

/// When queued work finishes, apart from the host waiting for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Only by [`finish`](super::Simulator::finish) and its like.
    Manual,
    /// This many [ticks](super::Simulator::tick) after it was queued. Lag delays work, not events:
    /// an event finishes with the work before it.
    Lag(u64),
    /// At random moments, drawn from this seed.
    Seeded(u64),
}

/// The settings of a [`Simulator`](super::Simulator).
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) devices: usize,
    pub(super) capacity: usize,
    pub(super) virtual_memory: bool,
    pub(super) device_events: bool,
    pub(super) advertised_features: PageFeatures,
    pub(super) working_features: PageFeatures,
    pub(super) peer_group: usize,
    pub(super) progress: Progress,
    pub(super) pinnable: usize,
    pub(super) host_pages: Option<usize>,
    pub(super) places: BTreeMap<usize, (String, Option<u32>)>,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// One device of 80 GiB with virtual memory, and [`Progress::Manual`].
    pub fn new() -> Self {
        Self {
            devices: 1,
            capacity: 80 << 30,
            virtual_memory: true,
            device_events: true,
            advertised_features: PageFeatures::default(),
            working_features: PageFeatures::default(),
            peer_group: usize::MAX,
            progress: Progress::Manual,
            pinnable: usize::MAX,
            host_pages: Some(usize::MAX),
            places: BTreeMap::new(),
        }
    }

    /// The number of devices.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// Each device's memory in bytes.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Whether the devices can map pages.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory, ..self }
    }

    /// Whether an event can cover a whole device, as from CUDA 12.5 on.
    pub fn device_events(self, device_events: bool) -> Self {
        Self { device_events, ..self }
    }

    /// Which features the devices advertise for pages, and which of those work. By default none.
    ///
    /// If RDMA does not, a marked page is made and then not opened to a device, as under WSL 2. If
    /// fabric handles do not, such a page is not made, as on a host without NVIDIA's IMEX service.
    pub fn page_features(self, advertised: PageFeatures, working: PageFeatures) -> Self {
        Self { advertised_features: advertised, working_features: working, ..self }
    }

    /// Only devices within a group of so many consecutive ordinals have peer access. By default all do.
    pub fn peer_group(self, devices: usize) -> Self {
        Self { peer_group: devices.max(1), ..self }
    }

    /// How many bytes of host memory can be pinned, as under a locked-memory limit.
    pub fn pinnable(self, pinnable: usize) -> Self {
        Self { pinnable, ..self }
    }

    /// How many bytes the host has for [its pages](crate::Device::create_host_page), by default any
    /// number. With `None` the driver makes no such pages, as before CUDA 12.2.
    pub fn host_pages(self, host_pages: Option<usize>) -> Self {
        Self { host_pages, ..self }
    }

    /// What a device says of its PCI address and the nearest NUMA node. By default it knows neither.
    pub fn place(mut self, ordinal: usize, pci_bus_id: &str, host_numa_id: Option<u32>) -> Self {
        self.places.insert(ordinal, (pci_bus_id.into(), host_numa_id));
        self
    }

    /// When work finishes.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }
}
