//! Snapshots of a cache, and their data types.
//!
//! See [`DeviceCache::snapshot`] and [`Config::oom_snapshot`](crate::Config::oom_snapshot).

mod refusal;
mod shard;
mod streams;

use std::panic::Location;

pub(crate) use refusal::{OomFile, Refused};
pub(crate) use shard::Described;
pub(crate) use streams::Streams;
pub use vramp_snapshot::*;

use crate::DeviceCache;
use crate::tracking::CallSite;

impl DeviceCache {
    /// Where the memory is, in the first cache and all its named and private pools.
    ///
    /// It changes nothing, waits for no GPU work, and breaks no capture. It takes time linear in
    /// the blocks, for which it holds up one stream's allocations after another's. Blocks have
    /// tags and call sites if the cache [tracks](crate::Config::track).
    pub fn snapshot(&self) -> crate::Result<Snapshot> {
        self.check_not_forked()?;
        Ok(take(self.pool(), &mut Streams::default()))
    }
}

fn take(member: &crate::pool::Pool, streams: &mut Streams) -> Snapshot {
    let (device, pools) = (&member.device, member.family.pools());
    let described = Device::new(device.ordinal(), device.name(), device.total_memory() as u64);
    let mut snapshot = Snapshot::new(described);
    snapshot.device.free_bytes = device.memory_info().ok().map(|info| info.free as u64);
    // First, since a pending block may wait for a stream of any pool.
    pools.iter().for_each(|pool| pool.list_streams(streams));
    snapshot.pools.extend(pools.iter().map(|pool| pool.snapshot(streams)));
    let private = member.family.private_pools();
    snapshot.pools.extend(private.iter().filter_map(|arena| arena.snapshot(streams)));
    for pool in &mut snapshot.pools {
        pool.blocks.sort_unstable_by_key(|block| block.ptr);
        pool.free.sort_unstable_by_key(|free| free.range.start);
    }
    snapshot.streams = streams.listed();
    snapshot
}

pub(crate) fn site_at(location: &Location<'_>) -> Site {
    Site::new(location.file(), location.line(), location.column())
}

impl From<&CallSite> for Site {
    fn from(call: &CallSite) -> Self {
        let mut site = site_at(call.location);
        site.tag = call.tag.as_deref().map(Into::into);
        site
    }
}
