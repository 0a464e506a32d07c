//! Going through a history, and following what PyTorch itself did with its memory.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::history::{History, Step};
use super::parse::Action;
use super::reserved::{Owner, Reserved};
use crate::live::Live;
use crate::{Cause, Op, Place, Region, Site, Span, State};

/// PyTorch rounds every block to this. A history does not say which got more.
const ROUNDING: u64 = 512;

/// What the allocator under which a file was recorded had done, up to some operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Original {
    /// The device memory that it held.
    pub reserved_bytes: u64,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// How often it got, mapped or returned a segment.
    pub segment_changes: u64,
    /// What the device had free at its latest refusal.
    pub free_at_refusal: Option<u64>,
}

pub(crate) struct Cursor {
    history: Arc<History>,
    next: usize,
    reserved: Reserved,
    /// By address, each with the index of the step that allocated it.
    blocks: BTreeMap<u64, (usize, State)>,
    /// Those that are open. Each goes by the number of the step that opened it.
    pool_ids: HashMap<Arc<str>, u64>,
    /// A pool that has been trimmed, and is closed by the next operation.
    closing: Option<u64>,
    original: Original,
}

impl Cursor {
    pub fn new(history: Arc<History>) -> Self {
        let reserved = history.reserved_at_start.clone().unwrap_or_default();
        let original = Original {
            reserved_bytes: reserved.bytes,
            peak_reserved_bytes: reserved.bytes,
            ..Original::default()
        };
        let (blocks, pool_ids) = Default::default();
        Self { history, next: 0, reserved, blocks, pool_ids, closing: None, original }
    }

    pub fn history(&self) -> Arc<History> {
        self.history.clone()
    }

    /// `None` if the history does not tell.
    pub fn original(&self) -> Option<Original> {
        self.history.reserved_at_start.as_ref().map(|_| self.original)
    }

    /// The steps that are done, and those in all.
    pub fn progress(&self) -> (usize, usize) {
        (self.next, self.history.steps.len())
    }

    fn last_step(&self) -> Option<&Step> {
        self.history.steps.get(self.next.checked_sub(1)?)
    }

    pub fn place(&self) -> Place {
        self.last_step().map_or(Place::Start, |step| step.place)
    }

    pub fn site(&self) -> Option<Site> {
        self.last_step()?.entry.site.clone()
    }

    pub fn pool(&self) -> Option<&str> {
        self.last_step()?.entry.pool.as_deref()
    }

    pub fn next(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        if let Some(id) = self.closing.take() {
            return live.pools.close(id).map(Some);
        }
        while let Some(Step { entry, place }) = self.history.steps.get(self.next) {
            let pool = &entry.pool;
            if let (Action::Alloc, Some(name)) = (entry.action, pool)
                && !self.pool_ids.contains_key(name)
            {
                let id = self.next as u64 + 1;
                self.pool_ids.insert(name.clone(), id);
                return live.pools.open_named(id, Some(name.to_string()), false).map(Some);
            }
            let (address, index) = (entry.addresses.start, self.next);
            self.next += 1;
            match entry.action {
                Action::Alloc => {
                    self.blocks.insert(address, (index, State::Live));
                    let pool = pool.as_ref().map_or(0, |name| self.pool_ids[name]);
                    return live.alloc(address, entry.size(), entry.stream, pool, *place).map(Some);
                }
                Action::FreeRequested => {
                    self.blocks.entry(address).and_modify(|(_, state)| *state = State::Pending);
                    return live.free(address, entry.size(), entry.stream).map(Some);
                }
                Action::Refused => {
                    self.original.free_at_refusal = entry.device_free;
                    return live.refuse(entry.size(), entry.stream).map(Some);
                }
                Action::FreeCompleted => {
                    if matches!(self.blocks.remove(&address), Some((_, State::Live))) {
                        return Err(Cause::Contradiction(
                            "a free completes that was not requested",
                        ));
                    }
                    continue;
                }
                Action::Reserve { is_expandable } => self.reserved.add(
                    &entry.addresses,
                    entry.stream,
                    pool.clone(),
                    is_expandable,
                )?,
                Action::Release { .. } => self.reserved.remove(&entry.addresses)?,
            }
            let original = &mut self.original;
            original.reserved_bytes = self.reserved.bytes;
            original.peak_reserved_bytes = original.peak_reserved_bytes.max(self.reserved.bytes);
            original.segment_changes += 1;
            // A pool that PyTorch has released must not go on holding memory in a replay. Closing
            // it alone would leave its segments until the next shortage.
            if let Some(name) = pool.as_ref().filter(|name| !self.reserved.has_memory_of(name))
                && let Some(&id) = self.pool_ids.get(name)
                && live.pools.is_empty(id)
            {
                self.closing = self.pool_ids.remove(name);
                return Ok(Some(Op::Trim { pool: live.pools.index(id)? }));
            }
        }
        live.notes.extend(&self.history.notes);
        Ok(None)
    }

    /// `None` if the history does not tell.
    pub fn layout(&self) -> Option<Vec<Region>> {
        let regions = self.reserved.ranges.iter().map(|(range, owner)| self.region(range, owner));
        self.original().map(|_| regions.collect())
    }

    fn region(&self, addresses: &Range<u64>, owner: &Owner) -> Region {
        let (mut spans, mut end, stream) = (Vec::new(), addresses.start, Some(owner.stream));
        let mut blocks = self.blocks.range(addresses.clone()).peekable();
        while let Some((&block, &(index, state))) = blocks.next() {
            let entry = &self.history.steps[index].entry;
            let room = blocks.peek().map_or(addresses.end, |(next, _)| **next) - block;
            let size = entry.size().checked_next_multiple_of(ROUNDING).unwrap_or(room).min(room);
            let requested = if state == State::Live { entry.size().min(size) } else { 0 };
            spans.extend((block > end).then(|| Span::free(block - end, stream)));
            spans.push(Span { size, requested, state, block, stream, site: entry.site.clone() });
            end = block + size;
        }
        spans.extend((addresses.end > end).then(|| Span::free(addresses.end - end, stream)));
        Region { address: addresses.start, pool: owner.pool.clone(), spans }
    }
}
