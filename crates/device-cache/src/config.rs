//! The settings of a cache.

use std::time::Duration;

/// Where a cache's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Mapped pages. Idle ones can be joined at new addresses, so holes are not wasted.
    Pages,
    /// Plain allocations, for devices without virtual memory. A buffer must fit in one, and one
    /// returns to the driver only when wholly idle.
    Segments,
}

/// The settings of a [`DeviceCache`](crate::DeviceCache).
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) limit: Option<usize>,
    pub(crate) backing: Backing,
    pub(crate) exact_peaks: bool,
    pub(crate) max_wait: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// No limit, mapped pages, no exact peaks, and waits of at most 10 seconds.
    pub fn new() -> Self {
        let max_wait = Duration::from_secs(10);
        Self { limit: None, backing: Backing::Pages, exact_peaks: false, max_wait }
    }

    /// Never reserve more than this many bytes. Idle memory never causes a refusal by itself.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// The backing to use. Where pages do not work, the cache uses segments anyway.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Keep the peaks of requested and allocated bytes exact with several streams too.
    ///
    /// All streams then update shared counters, which slows each call and caps thread scaling.
    pub fn exact_peaks(self, exact_peaks: bool) -> Self {
        Self { exact_peaks, ..self }
    }

    /// How long a trim, or an allocation about to be refused, waits for queued work.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }
}
