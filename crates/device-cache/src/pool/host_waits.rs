//! Waiting on the host for queued work, within a bound.

use std::sync::Arc;
use std::time::Duration;

use gpu_sys::sync::{Deadline, Timeline, warn_if_long};
use gpu_sys::{ErrorKind, Result};

use super::Pool;
use super::exchange::last_uses;
use crate::config::DEFAULT_MAX_WAIT;
use crate::shard::{SharedShard, Visitor};

impl Pool {
    /// The end of a wait that begins now.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.config.max_wait)
    }

    /// Waits until no guard holds frees off. Returns `deadline`, or one that is over if a guard stays.
    pub(crate) fn wait_for_free_guards(&self, deadline: Deadline) -> Deadline {
        let is_allowed = self.device.frees_are_allowed_within(deadline.left());
        if is_allowed { deadline } else { Deadline::now() }
    }

    /// Waits for other threads' captures to end, and says whether they have.
    ///
    /// One of those threads may be waiting for this one, as PyTorch's does for a captured backward
    /// pass. So this wait always has a bound, and is not made where memory can be got without it.
    pub(super) fn wait_for_captures(&self, deadline: Deadline) -> bool {
        self.device.captures_end_within(match deadline.left() {
            _ if self.hidden_captures.is_some() => Duration::ZERO,
            Duration::MAX => DEFAULT_MAX_WAIT,
            left => left,
        })
    }

    /// Waits for the work on all memory freed so far. False if the deadline came first.
    pub fn wait_for_work(&self, deadline: Deadline) -> Result<bool> {
        self.wait_for(&self.timelines_of_freed_memory(), deadline)
    }

    /// The same for the shards that are dirty for `visitor`, where that is enough.
    pub(super) fn wait_for_dirty(&self, visitor: Visitor, deadline: Deadline) -> Result<bool> {
        // A graph that was dropped in flight may run on any stream.
        if self.config.hides_work() || !self.device.poll_deferred() {
            return self.wait_for_work(deadline);
        }
        let shards = self.state().shards.dirty_for(visitor).to_vec();
        self.wait_for(&timelines_of_freed_memory(&shards), deadline)
    }

    /// The same for the work that `timelines` have been given so far.
    pub fn wait_for(&self, timelines: &[Arc<Timeline>], deadline: Deadline) -> Result<bool> {
        let wait = || {
            if self.hidden_captures.is_none() || deadline.left().is_zero() {
                return timelines
                    .iter()
                    .try_fold(true, |all, it| Ok(it.wait(it.now(), deadline.left())? && all));
            }
            match Timeline::wait_for_all(timelines, &self.device) {
                Err(error) if error.kind() == ErrorKind::HeldOff => Ok(false),
                outcome => outcome.map(|()| true),
            }
        };
        // Under a framework the wait may have no bound, and nothing else would tell the user of it.
        let may_be_long = self.config.hidden_captures && !deadline.left().is_zero();
        if may_be_long { warn_if_long(self.device.ordinal(), wait) } else { wait() }
    }

    /// Records an event behind all memory freed so far, for a capture that is about to begin. After
    /// a failure that memory stays busy.
    pub(crate) fn mark_freed_memory(&self) {
        for timeline in self.timelines_of_freed_memory() {
            timeline.note_capture();
        }
        self.keep_host_pages_for_graph();
    }

    pub(super) fn timelines_of_freed_memory(&self) -> Vec<Arc<Timeline>> {
        timelines_of_freed_memory(&self.state().shards)
    }

    /// Releases what dropped caches and others have left on the device.
    pub fn release_deferred(&self, deadline: Deadline) -> Result<()> {
        if !self.device.poll_deferred() && !self.device.frees_are_held_off() {
            self.wait_for_device(deadline)?;
        }
        Ok(())
    }

    /// Says whether the device was seen idle in time.
    pub fn wait_for_device(&self, deadline: Deadline) -> Result<bool> {
        match deadline.left() {
            // An old driver can only wait without a bound.
            Duration::ZERO => self.device.is_idle(),
            left => self.device.synchronize_timeout(left),
        }
    }
}

/// The timelines of all work that may still use the free memory of `shards`. It stamps their recent frees.
pub(super) fn timelines_of_freed_memory(shards: &[SharedShard]) -> Vec<Arc<Timeline>> {
    for shard in shards {
        shard.with_flushed(|_| ());
    }
    last_uses(shards).into_iter().map(|point| point.timeline).collect()
}
