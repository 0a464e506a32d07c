//! The cache of one device.

use std::fmt;
use std::sync::Arc;

use gpu_sys::{Device, Stream};

use crate::pool::Pool;
use crate::{Backing, Config, Error, Instance, Result, Stats};

/// A pool of one device's memory, which serves all streams. Clones are cheap and share it.
///
/// The memory returns to the driver after the last clone, [`Instance`] and
/// [`Buffer`](crate::Buffer) have gone. That never waits: if work is still queued, or the cache
/// uses segments, the release is [deferred](Device::defer). To be sure of it,
/// [`trim`](Self::trim) before the drop or [synchronise](Device::synchronize) after it.
#[derive(Clone)]
pub struct DeviceCache(Arc<Pool>);

impl DeviceCache {
    /// A cache with default settings. It reserves nothing until asked to.
    pub fn new(device: &Device) -> Self {
        Self::with_config(device, Config::new())
    }

    /// A cache with these settings.
    pub fn with_config(device: &Device, config: Config) -> Self {
        Self(Arc::new(Pool::new(device, config)))
    }

    /// The device whose memory this is.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The backing in use.
    pub fn backing(&self) -> Backing {
        self.0.config.backing
    }

    /// Why the cache uses segments, if it was asked for pages.
    pub fn fallback_reason(&self) -> Option<&gpu_sys::Error> {
        self.0.fallback_reason.as_ref()
    }

    /// The cache on `stream`. Instances of one stream share their cached memory.
    ///
    /// Keep the instance: this call takes the pool's lock, which allocation hits do not.
    pub fn instance(&self, stream: &Stream) -> Result<Instance> {
        if stream.device() != self.device() {
            return Err(Error::WrongDevice);
        }
        Ok(self.0.instance(stream))
    }

    /// The cache on a new stream.
    pub fn new_instance(&self) -> Result<Instance> {
        self.instance(&self.device().new_stream()?)
    }

    /// Returns every idle page or segment to the driver, and says how many bytes that was.
    ///
    /// It first waits for queued work, for at most [`Config::max_wait`]; what is busy after that
    /// stays cached. Freeing segments, or what a dropped cache left, waits for the whole device.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.0.trim()? as usize)
    }

    /// The present figures.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// Lowers every peak to its present value.
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// Checks the cache's internal invariants, in time linear in its blocks. This is for tests.
    pub fn check_invariants(&self) -> Result<()> {
        self.0.check().map_err(Error::Corrupt)
    }
}

impl fmt::Debug for DeviceCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCache").field(self.device()).field(&self.0.config).finish()
    }
}
