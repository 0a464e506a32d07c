//! Calling the program's callbacks for as long as they make room.

use std::cell::Cell;
use std::sync::Arc;

use gpu_sys::Stream;
use gpu_sys::sync::{Deadline, Timeline};

use super::Pool;
use super::trim::unless_held_off;
use crate::error::{OutOfMemory, Result};
use crate::request::BlockRequest;

/// Other threads may take all that is freed. That cannot be told from a callback which frees nothing and
/// keeps saying "try again" while other threads work. So it ends, after both this many rounds and `max_wait`.
const ROUNDS_WITHOUT_GAIN: usize = 1024;

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

struct LeaveCallback;

impl Drop for LeaveCallback {
    fn drop(&mut self) {
        IN_CALLBACK.set(false);
    }
}

/// One request's rounds of callbacks.
pub(super) struct Pressure<'a> {
    pool: &'a Pool,
    stream: &'a Stream,
    /// The best round so far, and what has passed since.
    least_live: u64,
    rounds_without_gain: usize,
    patience: Option<Deadline>,
    /// Set once no callback has made room.
    has_ended: bool,
    /// All rounds share one bound on their waits behind a capture.
    capture_deadline: Option<Deadline>,
}

impl<'a> Pressure<'a> {
    pub fn new(pool: &'a Pool, request: &BlockRequest<'a>) -> Self {
        let (rounds_without_gain, patience, has_ended, capture_deadline) = Default::default();
        let stream = request.stream;
        Self {
            pool,
            stream,
            least_live: u64::MAX,
            rounds_without_gain,
            patience,
            has_ended,
            capture_deadline,
        }
    }

    /// Asks the callbacks in turn until one makes room, and says whether to try the request again. An
    /// allocation made by a callback calls none.
    pub fn relieve(&mut self, report: &OutOfMemory) -> Result<bool> {
        let pools = self.pools_with_callbacks(report);
        if pools.is_empty() || self.has_ended || IN_CALLBACK.get() {
            return Ok(false);
        }
        // A callback that frees anything changes the usage, unless another thread allocates meanwhile. So
        // the allocations are counted before the first reading of it, and after the second.
        let (allocations, usage) = (self.allocations(), self.usage());
        if !self.is_worth_a_round(usage.0) {
            return Ok(false);
        }
        let mut callbacks = pools.iter().flat_map(|pool| &pool.config.on_pressure);
        let has_made_room = callbacks.any(|callback| {
            IN_CALLBACK.set(true);
            let _leave = LeaveCallback;
            callback.0(report) && (self.usage() != usage || self.allocations() != allocations)
        });
        if has_made_room && self.stream.is_capturing()? {
            self.finish_frees_of_capture()?;
        }
        // With nothing left to evict, another thread's callback may still have made room since the last try.
        self.has_ended = !has_made_room;
        Ok(true)
    }

    /// The request's own pool comes first. The others cannot help against a limit that is a named pool's own.
    fn pools_with_callbacks(&self, report: &OutOfMemory) -> Vec<Arc<Pool>> {
        let own_limit = self.pool.config.limit.filter(|_| self.pool.name.is_some());
        let is_own_limit = own_limit.is_some_and(|limit| report.live + report.requested > limit);
        let is_own = |pool: &Arc<Pool>| std::ptr::eq(&**pool, self.pool);
        let mut pools = self.pool.group.pools();
        pools.retain(|pool| pool.config.on_pressure.is_some() && (is_own(pool) || !is_own_limit));
        pools.sort_by_key(|pool| !is_own(pool));
        pools
    }

    fn is_worth_a_round(&mut self, live: u64) -> bool {
        if live < self.least_live {
            (self.least_live, self.rounds_without_gain) = (live, 0);
            self.patience = Some(self.pool.deadline());
        }
        self.rounds_without_gain += 1;
        self.rounds_without_gain <= ROUNDS_WITHOUT_GAIN
            || self.patience.is_some_and(|it| !it.has_passed())
    }

    /// The live bytes of all pools, and the device's free bytes.
    fn usage(&self) -> (u64, Option<usize>) {
        (
            self.pool.group.allocated_bytes(),
            self.pool.device.memory_info().ok().map(|info| info.free),
        )
    }

    fn allocations(&self) -> u64 {
        self.pool.group.pools().iter().map(|pool| pool.state().placed()).sum()
    }

    /// No event can be recorded behind a buffer that is freed on a captured stream. But the graph keeps what
    /// it uses, so all work on such a buffer was queued before the capture, and one wait for the device covers it.
    fn finish_frees_of_capture(&mut self) -> Result<()> {
        let mut pools = self.pool.group.pools();
        // A framework's graphs may use what was freed.
        pools.retain(|pool| !pool.config.hidden_captures);
        let (own, others): (Vec<_>, Vec<_>) = pools
            .iter()
            .flat_map(|pool| pool.timelines_of_freed_memory())
            .partition(|it| it.stream().is_some_and(|it| it.id() == self.stream.id()));
        let deadline = *self.capture_deadline.get_or_insert_with(|| self.pool.deadline());
        Ok(unless_held_off(Timeline::wait_behind_capture(&own, &others, deadline))?)
    }
}
