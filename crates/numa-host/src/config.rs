//! A cache's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::{Host, Observer, Placement, Strictness};

/// Where a cache gets its pinned memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// `Mapped`, or `Driver` when NUMA is off: the placement is [`Placement::None`] or the kernel
    /// has no nodes. Also `Driver` where the driver cannot register memory.
    #[default]
    Auto,
    /// It is mapped, bound and touched here, and then registered. This is the fastest to get.
    Mapped,
    /// `cuMemHostAlloc`, which chooses the node by itself.
    Driver,
    /// As `Driver`, and write-combined: reads by the CPU are very slow.
    WriteCombined,
}

/// The settings of a [`PinnedCache`](crate::PinnedCache).
#[derive(Clone)]
#[must_use]
pub struct Config {
    pub(crate) placement: Placement,
    pub(crate) strictness: Strictness,
    pub(crate) backing: Backing,
    pub(crate) shared_with_forks: bool,
    pub(crate) limit: usize,
    pub(crate) max_wait: Duration,
    pub(crate) staging_threads: usize,
    pub(crate) staging_chunk: usize,
    pub(crate) host: Option<Host>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// Memory that prefers the device's node, with no limit.
    pub fn new() -> Self {
        Self {
            placement: Placement::default(),
            strictness: Strictness::default(),
            backing: Backing::default(),
            shared_with_forks: false,
            limit: usize::MAX,
            max_wait: Duration::from_secs(5),
            staging_threads: 8,
            staging_chunk: 2 << 20,
            host: None,
            observer: None,
        }
    }

    /// The nodes that the memory should be on.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// Whether a placement that cannot be met is an error.
    pub fn strictness(self, strictness: Strictness) -> Self {
        Self { strictness, ..self }
    }

    /// Where the memory comes from.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Lets forked children read and write what the cache allocates, by old pointers, as they can
    /// CUDA's own pinned memory. It then seldom has huge pages, and takes longer to get.
    ///
    /// # Safety
    /// Such an access must not race with one by this process, or by a copy.
    pub unsafe fn share_with_forks(self) -> Self {
        Self { shared_with_forks: true, ..self }
    }

    /// The most bytes that are pinned at once, registered memory included.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// How long a trim, or an allocation that is short of memory, waits for the copies of dropped
    /// buffers. The default is five seconds.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The most threads that one staged copy uses. The default is eight, and one or none means the
    /// caller's own.
    pub fn staging_threads(self, staging_threads: usize) -> Self {
        Self { staging_threads, ..self }
    }

    /// The most bytes that such a thread copies at a time, rounded up to a power of two between 4 KiB and
    /// 1 GiB. Each thread has two such chunks. The default is 2 MiB.
    pub fn staging_chunk(self, bytes: usize) -> Self {
        Self { staging_chunk: bytes.clamp(4096, 1 << 30).next_power_of_two(), ..self }
    }

    /// The machine, in place of [`Host::new`].
    pub fn host(self, host: Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Tells `observer` of every buffer.
    pub fn observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer: Some(observer), ..self }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { placement, strictness, backing, limit, .. } = self;
        write!(f, "Config({placement:?}, {strictness:?}, {backing:?}, at most {limit} bytes)")
    }
}
