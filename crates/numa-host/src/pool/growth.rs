//! Misses: pinning more, and making room for that.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use gpu_sys::{Call, PinnedMemory};
use vramp_placement::Search;

use super::store::Segment;
use super::{Block, Class, Closing, Pool};
use crate::kernel::page_size;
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
    /// Lends a block from the heap.
    pub fn lend(&self, len: usize, patience: Patience) -> Result<Block> {
        let class = Class::of(len);
        if let Some(block) = self.take(class, len, Search::Quick) {
            return Ok(block);
        }
        self.with_room(len, patience, |missing| {
            loop {
                // Another thread may get to a new segment first.
                if let Some(block) = self.take(class, len, Search::Full) {
                    return Ok(block);
                }
                if let Err(error) = self.grow(class, len, missing) {
                    return self.take(Class::Large, len, Search::Full).ok_or(error);
                }
            }
        })
    }

    /// Lends the `len` bytes that `register` pins.
    pub fn admit(
        &self,
        len: usize,
        register: impl Fn() -> Result<PinnedMemory>,
    ) -> Result<PinnedMemory> {
        self.with_room(len, Patience::Wait, |missing| {
            self.pin(len, missing, &register).inspect(|_| self.state().lend(len))
        })
    }

    fn take(&self, class: Class, len: usize, search: Search) -> Option<Block> {
        let mut state = self.state();
        state.store.take(class, len, search).inspect(|block| state.lend(block.size))
    }

    fn grow(&self, class: Class, len: usize, missing: &MutexGuard<'_, ()>) -> Result<()> {
        let needed = class.round(len).next_multiple_of(page_size());
        let wanted = self.state().store.segment_len(class, needed);
        // Spare room serves only one class, so it must not take much of the limit.
        let room = self.room().min(needed.saturating_add(self.config.limit / 8));
        let wanted = (wanted.min(room) / page_size() * page_size()).max(needed);
        let pin = |len| self.pin(len, missing, || self.source.pin(len));
        let memory = match pin(wanted) {
            Err(error) if wanted > needed && is_shortage(&error) => pin(needed),
            outcome => outcome,
        }?;
        self.state().store.add(Segment::new(memory, class));
        Ok(())
    }

    /// The only place where the pinned bytes rise.
    fn pin(
        &self,
        len: usize,
        _missing: &MutexGuard<'_, ()>,
        acquire: impl FnOnce() -> Result<PinnedMemory>,
    ) -> Result<PinnedMemory> {
        if len > self.room() {
            let (limit, stats) = (self.config.limit, self.stats());
            return Err(ErrorKind::LimitReached { requested: len, limit, stats }.into());
        }
        let memory = acquire().map_err(|error| self.explain(error, len))?;
        let counts = &mut self.state().counts;
        counts.pinned_bytes += len;
        counts.peak_pinned_bytes = counts.peak_pinned_bytes.max(counts.pinned_bytes);
        counts.registrations += 1;
        Ok(memory)
    }

    fn room(&self) -> usize {
        self.config.limit - self.state().counts.pinned_bytes
    }

    /// Says what to change when the driver would not pin.
    fn explain(&self, error: Error, requested: usize) -> Error {
        use gpu_sys::ErrorKind::{Other, OutOfMemory};
        let ErrorKind::Driver(cause) = error.kind() else { return error };
        if !matches!(cause.call(), Some(Call::Register | Call::AllocPinned)) {
            return error;
        }
        let (cause, pinned) = (cause.clone(), self.state().counts.pinned_bytes);
        match self.source.host.kernel().locked_memory_limit() {
            Some(limit)
                if matches!(cause.kind(), OutOfMemory | Other)
                    && (pinned + requested) as u64 > limit =>
            {
                ErrorKind::LockedMemoryLimit { requested, pinned, limit, cause }.into()
            }
            _ => ErrorKind::PinningFailed { requested, cause }.into(),
        }
    }

    /// Repeats `attempt` while it is short of memory: as the copies of dropped buffers finish, and
    /// then as idle memory is unpinned.
    fn with_room<T>(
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
    pub(super) fn wait_for_any_pending(&self, time_left: impl Fn() -> Duration) -> bool {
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

fn is_shortage(error: &Error) -> bool {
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
