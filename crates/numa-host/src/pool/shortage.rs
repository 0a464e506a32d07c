//! Making room when no more can be pinned.

use std::time::Duration;

use gpu_sys::PinnedMemory;
use gpu_sys::sync::Deadline;

use super::{Closing, MissGuard, Pool};
use crate::order::wait_by_event;
use crate::{Error, ErrorKind, Result};

/// How long to wait for one buffer's copies before looking at all others again.
const WAIT_SLICE: Duration = Duration::from_millis(1);

/// Whether a request that is short of memory may wait for the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MayBlock {
    Yes,
    No,
}

impl Pool {
    /// Repeats `attempt` while it is short of memory: as the copies of dropped buffers finish, and
    /// then as idle memory is unpinned.
    pub(super) fn with_room<T>(
        &self,
        len: usize,
        may_block: MayBlock,
        attempt: impl Fn(&MissGuard<'_>) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(self.config.max_wait);
        let try_once = || {
            self.poll_graphs();
            let missing = self.lock_for_miss();
            self.collect(&missing);
            attempt(&missing)
        };
        loop {
            let outcome = try_once();
            let Err(error) = &outcome else { return outcome };
            let cannot_fit = || self.stats().live_bytes.saturating_add(len) > self.config.limit;
            if may_block == MayBlock::No || !is_shortage(error) || cannot_fit() {
                return outcome;
            }
            if !self.wait_for_any_pending(deadline) && !self.unpin_for(error, deadline) {
                // Another thread may have made the room that this one found nothing to make with.
                return try_once();
            }
        }
    }

    /// Unpins idle memory after `shortage`, and says whether another attempt may succeed.
    fn unpin_for(&self, shortage: &Error, deadline: Deadline) -> bool {
        let has_made_room = match shortage.kind() {
            ErrorKind::LimitReached { requested, .. } => {
                let lacking = requested.saturating_sub(self.room());
                lacking == 0 || self.unpin_some(lacking, deadline)
            }
            _ => {
                // Only callers' memory can be in the way of a registration, and that goes first.
                let wanted = match shortage.driver_kind() {
                    Some(gpu_sys::ErrorKind::AlreadyRegistered) => {
                        self.state().retired.iter().map(PinnedMemory::size).sum()
                    }
                    _ => usize::MAX,
                };
                self.unpin_some(wanted, deadline) || self.unpin_closed(deadline)
            }
        };
        if has_made_room {
            return true;
        }
        let others_are_unpinning = self.state().unpinning > 0 && !deadline.has_passed();
        if others_are_unpinning {
            std::thread::sleep(WAIT_SLICE);
        }
        others_are_unpinning
    }

    /// Unpins up to about `wanted` idle bytes if it may, and says whether any have gone.
    fn unpin_some(&self, wanted: usize, deadline: Deadline) -> bool {
        let device = &self.source.device;
        wanted > 0
            && self.stats().cached_bytes > 0
            && device.captures_end_within(deadline.left())
            && device.frees_are_allowed_within(deadline.left())
            && self.release_idle(wanted).0 > 0
    }

    /// Unpins what dropped caches still hold, since nobody can trim those.
    fn unpin_closed(&self, deadline: Deadline) -> bool {
        Closing::pools_of(&self.source.device).iter().any(|pool| {
            loop {
                pool.poll_graphs();
                pool.collect(&pool.lock_for_miss());
                if pool.unpin_some(usize::MAX, deadline) {
                    return true;
                }
                if !pool.wait_for_any_pending(deadline) {
                    return false;
                }
            }
        })
    }

    /// Waits until one more dropped buffer is free of copies, and says whether one is.
    fn wait_for_any_pending(&self, deadline: Deadline) -> bool {
        let mut waitable = self.pending_work();
        while !waitable.is_empty() {
            let mut unfinished = Vec::new();
            for until in waitable {
                if deadline.has_passed() {
                    return false;
                }
                let mut outcomes = until.iter().map(|point| wait_by_event(point, WAIT_SLICE));
                match outcomes.find(|outcome| outcome != &Ok(true)) {
                    None => return true,
                    Some(Ok(_)) => unfinished.push(until),
                    Some(Err(_)) => {}
                }
            }
            waitable = unfinished;
        }
        self.wait_for_unnamed(deadline) == Ok(true)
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
