//! Misses: pinning more.

use gpu_sys::{Call, PinnedMemory};
use vramp_placement::Search;

use super::shortage::is_shortage;
use super::store::{PAGE_ALIGNMENT, Segment};
use super::{Block, Class, MayBlock, MissGuard, Pool};
use crate::kernel::page_size;
use crate::{Error, ErrorKind, Result};

impl Pool {
    /// Lends a block from the heap.
    pub fn lend(&self, len: usize, may_block: MayBlock) -> Result<Block> {
        let class = Class::of(len);
        if let Some(block) = self.take(class, len, Search::Quick) {
            return Ok(block);
        }
        self.with_room(len, may_block, |missing| {
            let mut padding = 0;
            loop {
                // Another thread may get to a new segment first.
                if let Some(block) = self.take(class, len, Search::Full) {
                    return Ok(block);
                }
                match self.grow(class, len + padding, missing) {
                    // `cuMemHostAlloc` may pack a short segment behind other code's allocation.
                    Ok(start) if !start.is_multiple_of(PAGE_ALIGNMENT) => padding = PAGE_ALIGNMENT,
                    Ok(_) => {}
                    Err(error) => return self.take(Class::Large, len, Search::Full).ok_or(error),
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
        self.with_room(len, MayBlock::Yes, |missing| {
            self.pin(len, missing, &register).inspect(|_| self.state().lend(len))
        })
    }

    fn take(&self, class: Class, len: usize, search: Search) -> Option<Block> {
        let mut state = self.state();
        state.store.take(class, len, search).inspect(|block| state.lend(block.size))
    }

    /// Returns the new segment's address.
    fn grow(&self, class: Class, len: usize, missing: &MissGuard<'_>) -> Result<usize> {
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
        let start = memory.as_ptr().addr();
        self.state().store.add(Segment::new(memory, class));
        Ok(start)
    }

    /// The only place where the pinned bytes rise.
    fn pin(
        &self,
        len: usize,
        _missing: &MissGuard<'_>,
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

    pub(super) fn room(&self) -> usize {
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
}
