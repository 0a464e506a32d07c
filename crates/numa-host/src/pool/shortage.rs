//! Making room when no more can be pinned.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use gpu_sys::PinnedMemory;

use super::{Closing, Pool};
use crate::{Error, ErrorKind, Result};

/// How long to wait for one buffer's copies before looking at all others again.
const WAIT_SLICE: Duration = Duration::from_millis(1);

/// Whether a request that is short of memory may wait for the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Wait,
    Fail,
}

impl Pool {
    /// Repeats `attempt` while it is short of memory: as the copies of dropped buffers finish, and
    /// then as idle memory is unpinned.
    pub(super) fn with_room<T>(
        &self,
        len: usize,
        patience: Patience,
        attempt: impl Fn(&MutexGuard<'_, ()>) -> Result<T>,
    ) -> Result<T> {
        let start = Instant::now();
        let time_left = || self.config.max_wait.saturating_sub(start.elapsed());
        let try_once = || {
            self.poll_graphs();
            let missing = self.take_turn();
            self.collect(&missing);
            attempt(&missing)
        };
        loop {
            let outcome = try_once();
            let Err(error) = &outcome else { return outcome };
            let cannot_fit = || self.stats().live_bytes.saturating_add(len) > self.config.limit;
            if patience == Patience::Fail || !is_shortage(error) || cannot_fit() {
                return outcome;
            }
            if !self.wait_for_any_pending(time_left) && !self.unpin_for(error, time_left) {
                // Another thread may have made the room that this one found nothing to make with.
                return try_once();
            }
        }
    }

    /// Unpins idle memory after `shortage`, and says whether another attempt may succeed.
    fn unpin_for(&self, shortage: &Error, time_left: impl Fn() -> Duration) -> bool {
        let has_made_room = match shortage.kind() {
            ErrorKind::LimitReached { requested, .. } => {
                let lacking = requested.saturating_sub(self.room());
                lacking == 0 || self.unpin_some(lacking, &time_left)
            }
            _ => {
                // Only callers' memory can be in the way of a registration, and that goes first.
                let wanted = match shortage.driver_kind() {
                    Some(gpu_sys::ErrorKind::AlreadyRegistered) => {
                        self.state().retired.iter().map(PinnedMemory::size).sum()
                    }
                    _ => usize::MAX,
                };
                self.unpin_some(wanted, &time_left) || self.unpin_closed(&time_left)
            }
        };
        if has_made_room {
            return true;
        }
        let others_are_unpinning = self.state().unpinning > 0 && !time_left().is_zero();
        if others_are_unpinning {
            std::thread::sleep(WAIT_SLICE);
        }
        others_are_unpinning
    }

    /// Unpins up to about `wanted` idle bytes if it may, and says whether any have gone.
    fn unpin_some(&self, wanted: usize, time_left: &impl Fn() -> Duration) -> bool {
        let device = &self.source.device;
        wanted > 0
            && self.stats().cached_bytes > 0
            && device.captures_end_within(time_left())
            && device.frees_are_allowed_within(time_left())
            && self.release_idle(wanted).0 > 0
    }

    /// Unpins what dropped caches still hold, since nobody can trim those.
    fn unpin_closed(&self, time_left: &impl Fn() -> Duration) -> bool {
        Closing::pools_of(&self.source.device).iter().any(|pool| {
            loop {
                pool.poll_graphs();
                pool.collect(&pool.take_turn());
                if pool.unpin_some(usize::MAX, time_left) {
                    return true;
                }
                if !pool.wait_for_any_pending(time_left) {
                    return false;
                }
            }
        })
    }

    /// Waits until one more dropped buffer is free of copies, and says whether one is.
    fn wait_for_any_pending(&self, time_left: impl Fn() -> Duration) -> bool {
        let mut waitable = self.pending_fences();
        while !waitable.is_empty() {
            for index in (0..waitable.len()).rev() {
                if time_left().is_zero() {
                    return false;
                }
                let mut outcomes = waitable[index].iter().map(|fence| fence.wait(WAIT_SLICE));
                match outcomes.find(|outcome| outcome != &Ok(true)) {
                    None => return true,
                    Some(Err(_)) => drop(waitable.remove(index)),
                    Some(Ok(_)) => {}
                }
            }
        }
        false
    }
}

pub(super) fn is_shortage(error: &Error) -> bool {
    use crate::Obstacle::NodeFull;
    match error.kind() {
        ErrorKind::LimitReached { .. } | ErrorKind::LockedMemoryLimit { .. } => true,
        ErrorKind::Unplaceable(NodeFull { .. }) | ErrorKind::System { errno: libc::ENOMEM, .. } => {
            true
        }
        // A dropped buffer may hold the same addresses until it is unregistered.
        _ => matches!(
            error.driver_kind(),
            Some(gpu_sys::ErrorKind::OutOfMemory | gpu_sys::ErrorKind::AlreadyRegistered)
        ),
    }
}
