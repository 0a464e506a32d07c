//! Proving that safe code can reach none of a pool's memory, so that it may sleep.
//!
//! Safe code reaches memory through a buffer or by launching a graph. The caller shows all buffers that
//! it keeps out of reach. Any other must be one that only graphs keep, and their launches are barred.

use std::sync::{Arc, Weak};

use gpu_sys::sync::SyncPoint;

use crate::buffer::Buffer;
use crate::cache::DeviceCache;
use crate::captures::KeepAlive;
use crate::config::Config;
use crate::error::Result;
use crate::pool::{GroupMember, Pool};
use crate::stats::PoolId;

/// The graphs whose launches fail because a pool sleeps. Only `lift` ends that, and a drop does not.
#[derive(Debug)]
pub struct BarredGraphs {
    keep_alives: Vec<Weak<KeepAlive>>,
    members: Vec<Weak<dyn GroupMember>>,
}

/// What could still reach a pool's memory once its graphs are barred.
#[derive(Debug)]
pub struct Reach {
    /// The bytes of buffers that were not shown.
    pub stray_bytes: usize,
    /// Whether a graph that other code launches uses any of it.
    pub has_unseen_graph: bool,
    /// The work that has been queued on the buffers, on any device.
    pub work: Vec<SyncPoint>,
}

impl BarredGraphs {
    /// Bars all graphs that use the memory of `pool`, which refuses requests by now. No buffer may be
    /// among `shown` twice.
    pub fn bar(pool: &Pool, shown: &[&Buffer]) -> (Self, Reach) {
        let members = pool.members();
        let ids = Vec::from_iter(members.iter().map(|member| member.membership().id));
        let keep_alives: Vec<Arc<KeepAlive>> =
            pool.all_keep_alives().into_iter().filter_map(|it| it.downcast().ok()).collect();
        members.iter().for_each(|member| member.bar_launches(true));
        let mut has_unseen_graph = members.iter().any(|member| member.has_unseen_graph());
        let describe = |buffer: &Buffer| {
            is_of(buffer, pool, &ids).then(|| (buffer.len(), Vec::from_iter(buffer.all_uses())))
        };
        let mut known = Vec::from_iter(shown.iter().filter_map(|buffer| describe(buffer)));
        for keep_alive in &keep_alives {
            let keepers = keep_alive.set_asleep(true);
            has_unseen_graph |= keepers.has_unseen_graph;
            if !keepers.has_owner {
                known.extend(keep_alive.with_dropped(|it| describe(it.downcast_ref()?)).flatten());
            }
        }
        let in_members = members.iter().filter_map(|it| it.snapshot(&mut Default::default()));
        let live = in_members.map(|it| it.requested_bytes as usize).sum::<usize>()
            + pool.stats().requested_bytes;
        let reach = Reach {
            stray_bytes: live - known.iter().map(|(len, _)| len).sum::<usize>(),
            has_unseen_graph,
            work: known.into_iter().flat_map(|(_, work)| work).collect(),
        };
        let keep_alives = keep_alives.iter().map(Arc::downgrade).collect();
        (Self { keep_alives, members: members.iter().map(Arc::downgrade).collect() }, reach)
    }

    /// Lets them be launched again.
    pub fn lift(self) {
        self.keep_alives.iter().filter_map(Weak::upgrade).for_each(|it| _ = it.set_asleep(false));
        self.members.iter().filter_map(Weak::upgrade).for_each(|it| it.bar_launches(false));
    }
}

/// Whether the buffer's memory is of `pool`, or of one of the graph pools `members`.
fn is_of(buffer: &Buffer, pool: &Pool, members: &[PoolId]) -> bool {
    let is_pools = || {
        buffer.existing_extras().is_none_or(|extras| extras.owner.is_none())
            && std::ptr::eq(&*buffer.lease().pool, pool)
    };
    buffer.pool_block().map_or_else(is_pools, |it| members.contains(&it.pool()))
}

impl DeviceCache {
    /// A named pool with this cache's settings, whose pages suit sleeping. For the crate `gpu-sleep` alone.
    #[doc(hidden)]
    pub fn create_region(&self, name: &str) -> Result<Self> {
        let region = self.create_pool(name, Config { is_region: true, ..self.pool().config() })?;
        // Segments could never sleep. This cache has pages, so a later try may get them too.
        region.fallback_reason().cloned().map_or(Ok(region), |error| Err(error.into()))
    }
}
