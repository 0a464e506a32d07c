//! Waiting on the host for queued work, within a bound.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_sys::Result;

use super::Pool;
use crate::timeline::Timeline;

/// When waiting must end.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn left(self) -> Duration {
        self.allowed.saturating_sub(self.start.elapsed())
    }
}

impl Pool {
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.config.max_wait)
    }

    /// What is left of `deadline` once frees are not held off, which may be nothing.
    pub fn outlast_free_guards(&self, deadline: Deadline) -> Deadline {
        let is_allowed = self.device.frees_are_allowed_within(deadline.left());
        if is_allowed { deadline } else { Deadline::now() }
    }

    /// Waits for the work on all memory freed so far.
    pub(super) fn wait_for_work(&self, deadline: Deadline) -> Result<()> {
        let timelines = self.timelines_of_freed_memory();
        timelines.iter().try_for_each(|timeline| timeline.wait(deadline.left()).map(drop))
    }

    /// Records an event behind all memory freed so far. After a failure that memory stays busy.
    pub fn mark_freed_memory(&self) {
        self.timelines_of_freed_memory().iter().for_each(|it| drop(it.poll(it.now())));
    }

    fn timelines_of_freed_memory(&self) -> Vec<Arc<Timeline>> {
        let state = self.state();
        for shard in &state.shards {
            shard.state.with(|state| shard.flush_recent(state));
        }
        state.last_uses().into_iter().map(|moment| moment.timeline).collect()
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
