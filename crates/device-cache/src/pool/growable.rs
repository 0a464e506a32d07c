//! Blocks that grow and shrink in place.
//!
//! Each lies at the start of a reservation of its own. The pages beyond its end are idle memory of `Class::Whole`
//! in its stream's heap: no other request is placed there, but a trim or a shortage releases them. A later buffer
//! of the stream inherits the reservation with those pages.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use gpu_sys::DevicePtr;
use gpu_sys::sync::FINISHED;
use vramp_pages::Attempt;
use vramp_placement::{Class, Extent, FreeRange, Location, Pick};

use super::exchange::give;
use super::{HostPages, Pool, State};
use crate::error::{ErrorKind, NotSpilled, Result};
use crate::placement::{Pieces, Placement};
use crate::request::BlockRequest;
use crate::shard::Shard;

/// What a growable buffer has beside its block. Its addresses are taken for as long as this lives.
#[derive(Debug)]
pub(crate) struct Growth {
    pub addresses: Range<DevicePtr>,
    pub max_len: usize,
    /// The buffer's length, for a stand-in kernel that a graph has recorded.
    pub len: AtomicUsize,
    /// The most that it had in a capture, since it was last seen to be kept by no graph.
    pub captured_len: AtomicUsize,
}

/// Addresses of a pool, and the buffer that has them or had them last.
pub(super) struct Reserved(Range<DevicePtr>, Weak<Growth>);

impl Pool {
    /// The addresses for a new growable buffer of `shard`.
    pub(crate) fn reserve_growable(&self, shard: &Shard, max_len: usize) -> Result<Arc<Growth>> {
        let mut state = self.state();
        self.check_awake()?;
        if !state.pages().has_pages() {
            return Err(
                ErrorKind::Unsupported("only the strategy `paged` has growable buffers").into()
            );
        }
        let State { growable, table, .. } = &mut *state;
        growable.retain(|it| it.1.strong_count() > 0 || !table.forget_growable(&it.0));
        let fits = |Reserved(range, user): &Reserved| {
            user.strong_count() == 0
                && range.end - range.start >= max_len as u64
                && state.is_idle_for(shard, range)
        };
        let addresses = match state.growable.iter().position(fits) {
            Some(index) => state.growable.swap_remove(index).0,
            None => state.table.reserve_growable(max_len as u64)?,
        };
        let (len, captured_len) = Default::default();
        let growth = Arc::new(Growth { addresses: addresses.clone(), max_len, len, captured_len });
        state.growable.push(Reserved(addresses, Arc::downgrade(&growth)));
        Ok(growth)
    }

    /// Makes the block of a buffer of `len` bytes as long as `request` asks, and counts that. Its stream follows
    /// all work on what it gives up. After an error it is as it was.
    pub(crate) fn resize(
        &self,
        (shard, growth): (&Shard, &Growth),
        (pieces, len): (&mut Pieces, usize),
        request: &BlockRequest<'_>,
    ) -> Result<()> {
        self.check_awake()?;
        let pieces = std::cell::RefCell::new(pieces);
        let attempt = || {
            let (mut state, pieces) = (self.state(), &mut **pieces.borrow_mut());
            let added = pieces.ptr + pieces.size..pieces.ptr + request.shape.size;
            if self.is_asleep() || state.back(shard, growth, added)?.is_none() {
                return Ok(None);
            }
            recut(shard, (pieces, len), request);
            state.sample_usage();
            Ok(Some(()))
        };
        if attempt()?.is_some() {
            return Ok(());
        }
        let reclaim = |deadline| {
            self.release_deferred(self.wait_for_free_guards(deadline))?;
            self.trim_group(self.wait_for_free_guards(deadline), HostPages::Keep)
                .and_then(|()| attempt())
        };
        let usage = || self.state().pool_usage();
        // A refusal is of what is missing, since the rest counts as live.
        let missing = BlockRequest {
            len: request.len.saturating_sub(len),
            site: request.site.clone(),
            ..*request
        };
        self.handle_oom(&missing, None, reclaim, |_, _| Ok(Err(NotSpilled::Growable)), usage)
    }
}

impl State {
    /// Whether growable buffers have left pages that are idle or soon will be. No other request can use
    /// those as they are.
    pub(super) fn has_idle_growable_pages(&self) -> bool {
        if self.growable.is_empty() {
            return false;
        }
        let mut has_any = self.shards.with_freed_memory().iter().any(|shard| {
            shard.state.with(|state| state.pending.iter().any(|it| it.value.class == Class::Whole))
        });
        self.for_each_heaps(|heaps| {
            let mut idle = heaps[Class::Whole].free_ranges(0);
            has_any |= idle.any(|it| self.pages().within(it.start..it.end()).next().is_some());
        });
        has_any
    }

    /// Whether `shard` can use all the pages in `range` at once.
    fn is_idle_for(&self, shard: &Shard, range: &Range<DevicePtr>) -> bool {
        let idle_in = |heap: &vramp_placement::Heap| -> u64 {
            heap.free_ranges(0).filter(|it| range.contains(&it.start)).map(|it| it.len).sum()
        };
        let own = shard.state.with(|state| idle_in(&state.heaps[Class::Whole]));
        own + idle_in(&self.unowned[Class::Whole])
            == self.pages().bytes_within(range.clone(), Location::Device)
    }

    /// Makes `added`, which may be empty, idle memory of `shard`.
    fn back(&mut self, shard: &Shard, growth: &Growth, added: Range<DevicePtr>) -> Attempt<()> {
        let is_at_hand = || {
            added.is_empty()
                || shard.state.with(|it| it.heaps[Class::Whole].free_around(&added).is_some())
        };
        if is_at_hand() {
            return Ok(Some(()));
        }
        let is_own = |it: &FreeRange| growth.addresses.contains(&it.start);
        give(
            shard,
            Class::Whole,
            Pick::Where(0, &is_own).take(&mut self.unowned[Class::Whole], FINISHED),
        );
        if is_at_hand() {
            return Ok(Some(()));
        }
        self.release_pages_of_ended()?;
        let region = growth.addresses.start;
        let attach = |run: Range<u64>| {
            let extent =
                Extent { start: run.start, len: run.end - run.start, stamp: FINISHED, region };
            give(shard, Class::Whole, vec![extent]);
        };
        Ok(self.table.back_growable(added.clone(), attach)?.filter(|()| is_at_hand()))
    }

    /// Comes before new pages are made, so that dropped buffers' pages do not pile up beside them.
    fn release_pages_of_ended(&mut self) -> gpu_sys::Result<()> {
        let ended = self.growable.iter().filter(|it| it.1.strong_count() == 0);
        let ended = Vec::from_iter(
            ended.map(|it| it.0.clone()).filter(|it| self.pages().has_any_of(it.clone())),
        );
        if ended.is_empty() || self.keeps_addresses {
            return Ok(());
        }
        let is_ended = |it: &FreeRange| ended.iter().any(|range| range.contains(&it.start));
        let shards = self.shards.to_vec();
        self.release_picked(&shards, Pick::Where(0, &is_ended), HostPages::Keep, |_, it| {
            is_ended(it)
        })
    }
}

/// Moves the end of the block. What it gains must be idle memory of the shard.
fn recut(shard: &Shard, (pieces, len): (&mut Pieces, usize), request: &BlockRequest<'_>) {
    let (start, old, new) = (pieces.ptr, pieces.size, request.shape.size);
    let extent =
        |from, to, stamp| Extent { start: start + from, len: to - from, stamp, region: start };
    shard.state.with(|state| {
        let heap = &mut state.heaps[Class::Whole];
        if new > old {
            let added = start + old..start + new;
            let idle = heap.free_around(&added).expect("it has just been backed");
            pieces.blocks.push(heap.carve(&idle, added).id);
        }
        pieces.blocks.drain(..).for_each(|id| _ = heap.detach(id));
        pieces.blocks.extend((new > 0).then(|| heap.attach_in_use(extent(0, new, FINISHED))));
        if new < old {
            heap.attach(extent(new, old, shard.timeline.now()));
        }
        shard.mark_dirty(state);
        (pieces.size, pieces.capacity) = (new, new);
        let placement = Placement::Other(std::mem::replace(pieces, Pieces::uncounted(start, 0)));
        shard.readmit(state, (start, len, old), (&placement, request));
        if let Placement::Other(resized) = placement {
            *pieces = resized;
        }
    });
}
