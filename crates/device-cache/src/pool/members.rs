//! Graph pools, as the pool that they are made from sees them.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpu_sys::sync::{Deadline, SyncPoint};
use vramp_pages::{Attempt, Checked, PageTable, Supply};
use vramp_placement::policy::Backing;
use vramp_placement::{ByClass, Holes};
use vramp_snapshot::PoolKind;

use super::report::PoolUsage;
use super::{GraphPoolList, HostPages, Pool, Spill, Streams, new_page_table};
use crate::error::{NotSpilled, Result};
use crate::events::Events;
use crate::record::Recording;
use crate::request::BlockRequest;
use crate::stats::{PoolId, PoolStats};

/// A graph pool, as a member of a [`PoolGroup`](super::PoolGroup).
pub trait GroupMember: Send + Sync {
    /// What it was given when it was made.
    fn membership(&self) -> &Membership;

    /// Its present figures.
    fn stats(&self) -> PoolStats;

    /// The idle bytes that `request` may use.
    fn usable_bytes(&self, request: &BlockRequest<'_>) -> u64;

    /// Whether a trim would find anything to release, once the work on it has finished.
    fn can_release(&self) -> bool;

    /// The bytes of its device pages that hold no live block.
    fn bytes_of_idle_pages(&self) -> u64;

    /// Adds its idle ranges that share a page with a live block.
    fn count_unreleasable(&self, holes: &mut ByClass<Holes>);

    /// Releases what nothing can use any more, waiting for the work on it until `deadline`.
    fn trim(&self, deadline: Deadline) -> gpu_sys::Result<()>;

    /// Its part of a snapshot, or `None` if it is deleted.
    fn snapshot(&self, streams: &mut Streams) -> Option<vramp_snapshot::Pool>;

    /// Runs `body` on its page table, under its lock.
    fn with_table(&self, body: &mut dyn FnMut(&mut PageTable));

    /// The work outside its graphs that may still use its freed memory.
    fn freed_work(&self) -> Vec<SyncPoint>;

    /// The `KeepAlive` of each of its live blocks.
    fn keep_alives(&self) -> Vec<Arc<dyn Any + Send + Sync>>;

    /// Makes the launches of its graphs fail, or work again.
    fn bar_launches(&self, is_barred: bool);

    /// Whether other code launches one of its graphs, which therefore cannot be barred.
    fn has_unseen_graph(&self) -> bool;

    /// Checks its invariants.
    fn check(&self) -> Checked;
}

/// A graph pool's place in its group.
pub struct Membership {
    /// The graph pool's id.
    pub id: PoolId,
    /// Who listens to it.
    pub events: Events,
    /// Dropped before the parent, so that the trace closes the two in that order.
    _recording: Option<Recording>,
    /// Whose settings and limit it shares, and whose trims cover it.
    pub parent: Arc<Pool>,
}

/// The graph pools that were made from one pool.
#[derive(Default)]
pub(super) struct Members {
    all: GraphPoolList<dyn GroupMember>,
    /// Those in which a trim may find something to release.
    untrimmed: GraphPoolList<dyn GroupMember>,
    /// The device's bytes that they have ever released.
    released: AtomicU64,
}

impl Pool {
    /// What a new graph pool needs: its place in the group, and an empty page table. With no `supply`,
    /// that gets its memory as this pool does.
    pub fn new_member(self: &Arc<Self>, supply: Option<Supply>) -> (Membership, PageTable) {
        let (id, recording) =
            (PoolId::next(), self.recording.as_ref().map(Recording::add_private_pool));
        let tap = recording.as_ref().map(|recording| recording.tap.clone());
        let events = Events { tap, usage: None, graph_pool: Some(id), ..self.events.clone() };
        let table =
            new_page_table(&self.device, (&self.config, supply), &self.group, &events, false);
        (Membership { id, events, _recording: recording, parent: self.clone() }, table)
    }

    /// A longer request gets a segment of its own.
    pub fn max_split_size(&self) -> Option<usize> {
        self.config.max_split_size
    }

    /// Whether graphs that the cache cannot see may use any freed address.
    pub fn keeps_addresses(&self) -> bool {
        self.config.keeps_addresses()
    }

    /// Makes room for a request that one of its graph pools could not place, or refuses it.
    pub fn handle_oom_of<T>(
        &self,
        member: &dyn GroupMember,
        request: &BlockRequest<'_>,
        attempt: impl Fn() -> Attempt<T>,
        attempt_spill: impl Fn() -> Attempt<T>,
    ) -> Result<T> {
        let reclaim = |deadline| {
            self.trim_group(self.wait_for_free_guards(deadline), HostPages::Keep)
                .and_then(|()| attempt())
        };
        let spill = |spill: &Spill, _| {
            let (placed, mut why) = (attempt_spill()?, NotSpilled::NoPages);
            member.with_table(&mut |table| why = spill.obstacle_in(table));
            Ok(placed.ok_or(why))
        };
        let usage = || {
            let PoolStats { reserved_bytes: reserved, allocated_bytes, .. } = member.stats();
            // The rest has spilled.
            let live = allocated_bytes.min(reserved);
            let pending = reserved.saturating_sub(live + member.usable_bytes(request) as usize);
            PoolUsage {
                reserved,
                live,
                pending,
                in_idle_pages: member.bytes_of_idle_pages() as usize,
            }
        };
        self.handle_oom(request, Some(member.membership()), reclaim, spill, usage)
    }

    /// The graph pools that were made from it.
    pub(crate) fn members(&self) -> Vec<Arc<dyn GroupMember>> {
        self.members.all.to_vec()
    }

    /// Trims it and those graph pools, and returns the number of the device's bytes released.
    pub(crate) fn trim_with_members(&self, deadline: Deadline) -> gpu_sys::Result<u64> {
        let Members { all, released, .. } = &self.members;
        let before = released.load(Relaxed);
        if !all.is_empty() {
            // Graphs that were dropped in flight may keep buffers of this pool.
            self.release_deferred(deadline)?;
        }
        let own = self.trim(deadline, HostPages::Release)?;
        self.group.spill.iter().for_each(|spill| spill.forecast.note_trim());
        self.trim_members(deadline)?;
        Ok(own + (released.load(Relaxed) - before))
    }

    /// Trims those graph pools alone.
    pub(super) fn trim_members(&self, deadline: Deadline) -> gpu_sys::Result<()> {
        self.members.untrimmed.to_vec().iter().try_for_each(|member| member.trim(deadline))
    }
}

impl Membership {
    /// Lets trims, shortages, statistics and snapshots cover the graph pool for as long as it lives.
    pub fn enlist(&self, member: Weak<dyn GroupMember>) {
        self.parent.members.all.add(self.id, member.clone());
        self.parent.group.members.add(self.id, member);
    }

    /// The graph pools that the parent's next trim visits. Each adds and removes itself.
    pub fn untrimmed(&self) -> &GraphPoolList<dyn GroupMember> {
        &self.parent.members.untrimmed
    }

    /// Counts bytes of the device that the graph pool has returned to the driver.
    pub fn count_released(&self, bytes: u64) {
        self.parent.members.released.fetch_add(bytes, Relaxed);
    }

    /// The graph pool's part of a snapshot, with no blocks yet.
    pub fn empty_snapshot(&self, table: &PageTable) -> vramp_snapshot::Pool {
        let strategy = if table.map().has_pages() { "paged" } else { "segments" };
        super::snapshot::pages_of(table, self.kind(), strategy.into())
    }

    pub(super) fn kind(&self) -> PoolKind {
        PoolKind::private(self.id.get(), self.parent.name.as_deref().map(Into::into))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Pool { device, group, members, .. } = &*self.parent;
        if !device.origin().is_forked() {
            for list in [&group.members, &members.all, &members.untrimmed] {
                list.remove(self.id);
            }
        }
    }
}

impl std::fmt::Debug for Membership {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.id.fmt(f)
    }
}

/// The figures of those of `members` that are not yet deleted.
pub(crate) fn stats_of_undeleted(members: &[Arc<dyn GroupMember>]) -> Vec<PoolStats> {
    members.iter().map(|member| member.stats()).filter(|stats| !stats.is_deleted()).collect()
}
