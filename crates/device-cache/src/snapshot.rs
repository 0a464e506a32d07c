//! Snapshots of a cache, and their data types.
//!
//! See [`DeviceCache::snapshot`] and [`Config::oom_snapshot`](crate::Config::oom_snapshot).

pub use vramp_snapshot::*;

use crate::cache::DeviceCache;
use crate::pool::Streams;

impl DeviceCache {
    /// Where the memory is, in the first cache and all its named and graph pools.
    ///
    /// It changes nothing, waits for no GPU work, and breaks no capture. It takes time linear in
    /// the blocks, for which it holds up one stream's allocations after another's. Blocks have
    /// tags and call sites if the cache [tracks](crate::Config::track).
    pub fn snapshot(&self) -> crate::Result<Snapshot> {
        self.check_not_forked()?;
        Ok(self.pool().group_snapshot(&mut Streams::default()))
    }
}
