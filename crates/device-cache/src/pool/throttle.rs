//! Holding the host back when it runs so far ahead that other streams' freed memory piles up.
//!
//! A wait on the GPU would do as well, but could deadlock with a kernel that waits for a peer. One
//! on the host can be given up.

use std::time::{Duration, Instant};

use gpu_sys::sync::SyncPoint;
use vramp_pages::Attempt;
use vramp_placement::policy::Need;
use vramp_placement::{Class, MIB};

use super::miss::Miss;
use super::{Pool, State};
use crate::placement::Placement;
use crate::request::MayBlock;
use crate::shard::Shard;

/// Below this many pending bytes, the pool grows instead of waiting.
const ALWAYS_ALLOWED: u64 = 256 * MIB;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(20);

impl Pool {
    /// Places a request that might grow the pool beyond [`max_pending`](crate::Config::max_pending),
    /// by waiting for other streams' memory instead. `None` leaves it to the usual way.
    pub(super) fn attempt_throttled(&self, miss: &Miss<'_>) -> Attempt<Placement> {
        let Some(percent) = self.config.max_pending else { return Ok(None) };
        let may_wait =
            miss.asked.may_block == MayBlock::Yes && miss.need.request.class() == Class::Large;
        let mut start = None;
        while may_wait && !self.device.has_open_capture() {
            let mut state = self.state();
            let demand = state.demand_with(miss.need.request.size);
            let allowance = (demand / 100).saturating_mul(percent.into()).max(ALWAYS_ALLOWED);
            let ceiling = demand.saturating_add(allowance + state.tolerated);
            if state.pages().reserved() + miss.need.request.size <= ceiling {
                break;
            }
            let mut busy = state.busy_elsewhere(miss);
            busy.extend(state.donors(miss).chain([&***miss.shard]).filter_map(pending_in));
            if busy.iter().map(|(_, bytes)| bytes).sum::<u64>() < miss.need.request.size
                || self.device.frees_are_held_off()
            {
                break;
            }
            let placed = self
                .attempt(&mut state, &Miss { need: Need { limit: ceiling, ..miss.need }, ..*miss });
            drop(state);
            if let Some(placement) = placed? {
                return Ok(Some(placement));
            }
            if !self.wait_for_any(&busy, *start.get_or_insert_with(Instant::now))? {
                tracing::debug!("other streams are stuck, so more of their memory may be pending");
                self.state().tolerated += demand / 4;
                break;
            }
        }
        Ok(None)
    }

    /// False if the wait ran out.
    fn wait_for_any(&self, busy: &[(SyncPoint, u64)], start: Instant) -> gpu_sys::Result<bool> {
        while start.elapsed() < LONGEST_WAIT.min(self.config.max_wait) {
            for (point, _) in busy {
                if point.is_done()? || self.device.has_open_capture() {
                    return Ok(true);
                }
            }
            std::thread::sleep(POLL);
        }
        Ok(false)
    }
}

impl State {
    /// For each other stream, the bytes of its large ranges that are not known to be usable, and
    /// when all of them will be.
    fn busy_elsewhere(&self, miss: &Miss<'_>) -> Vec<(SyncPoint, u64)> {
        let busy_in = |donor: &Shard| {
            let safe = miss.shard.timeline.followed(&donor.timeline);
            let (stamp, bytes) = donor.state.with(|state| {
                let busy = state.heaps[Class::Large].free_ranges(0).filter(|it| it.stamp > safe);
                busy.fold((0, 0), |(stamp, bytes), it| {
                    (it.stamp.max(stamp), bytes + it.stamped_end - it.start)
                })
            });
            (bytes > 0).then(|| (SyncPoint { timeline: donor.timeline.clone(), stamp }, bytes))
        };
        self.donors(miss).filter_map(busy_in).collect()
    }
}

/// The bytes of a shard's large blocks that wait for other streams, and the oldest of those waits.
fn pending_in(shard: &Shard) -> Option<(SyncPoint, u64)> {
    shard.state.with(|state| {
        let large = || state.pending.iter().filter(|it| it.value.class == Class::Large);
        let unfinished = large().filter_map(|it| {
            Some((it.serial, it.until.iter().find(|it| !it.precedes(&shard.timeline))?))
        });
        let (_, oldest) = unfinished.min_by_key(|&(serial, _)| serial)?;
        Some((oldest.clone(), large().map(|it| it.bytes).sum()))
    })
}
