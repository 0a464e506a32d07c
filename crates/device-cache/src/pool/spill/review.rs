//! Returning host pages that have long been idle.
//!
//! After a spike all requests may be hits, and no thread of ours runs. So while a pool has host pages,
//! each shard knows when the next review is due, and sends its first request after that to the pool.
//! A review never waits for the GPU.

use std::time::{Duration, Instant};

use gpu_sys::sync::FINISHED;
use gpu_sys::{Mark, Result};
use vramp_placement::policy::Backing;
use vramp_placement::{Class, Extent, Pick};

use crate::pool::exchange::{give, take_safe};
use crate::pool::miss::Miss;
use crate::pool::trim::HostPages;
use crate::pool::{Pool, State};
use crate::shard::Shard;

/// What a pool knows of the use of its host pages.
#[derive(Debug, Default)]
pub(in crate::pool) struct Review {
    due: Option<Instant>,
    /// The most bytes that a spill has left live on the host since the last review.
    busiest: u64,
    /// Whether the last review found that most host pages had not been needed, and none has been since.
    has_surplus: bool,
    /// Set once a graph that the pool cannot see may name a host page, until a trim has released them all.
    pub is_barred: bool,
}

impl Pool {
    /// Releases the idle host pages, if a review is due and finds that most of them have not been needed.
    pub(in crate::pool) fn review_host_pages(&self, miss: &Miss<'_>) -> Result<()> {
        let Some(spill) = &self.group.spill else { return Ok(()) };
        let (mut state, now) = (self.state(), Instant::now());
        if state.review.due.is_some_and(|due| due <= now) {
            let busiest = std::mem::take(&mut state.review.busiest);
            state.review.has_surplus = state.pages().spilled() > 2 * busiest;
            state.schedule_review(spill.idle_time);
        }
        let is_due = miss.shard.state.with(|it| {
            let is_due = it.review_due.take_if(|due| *due <= now).is_some();
            let next = || now.checked_add(spill.idle_time);
            it.review_due = state.review.due.and_then(|_| it.review_due.or_else(next));
            is_due
        });
        if !is_due || state.review.is_barred || self.device.has_open_capture() {
            return Ok(());
        }
        let keeps_addresses = self.config.keeps_addresses();
        let finished = if keeps_addresses { finished_stamp(miss)? } else { FINISHED };
        if !state.review.has_surplus || !state.has_idle_host_page() || state.table.is_being_copied()
        {
            return Ok(());
        }
        if keeps_addresses {
            let take = |heap: &mut _| Pick::Movable.take(heap, finished);
            let idle = miss.shard.state.with(|it| take(&mut it.heaps[Class::Spilled]));
            state.release_host_pages_of(miss.shard, idle)
        } else {
            state.release_idle_host_pages()
        }
    }

    /// Comes before a capture, whose graph may use a spilled buffer even after that is freed.
    pub(in crate::pool) fn keep_host_pages_for_graph(&self) {
        if self.config.keeps_addresses() {
            let mut state = self.state();
            state.review.is_barred |= state.pages().spilled() > 0;
        }
    }
}

/// The last stamp of the requesting stream up to which all work is over.
///
/// Beside unannounced captures a shard's timeline advances only by a wait for the whole device, which could hang a
/// collective. So a review marks the stream that the request has named, for the next one to ask. A program may make that
/// stream wait for a block's other users only after the free, so the mark stands for the frees of a whole period before.
fn finished_stamp(miss: &Miss<'_>) -> Result<u64> {
    let (stamp, mark) = (miss.shard.timeline.advance(), miss.asked.stream.mark()?);
    let earlier = miss.shard.state.with(|it| {
        let covered = std::mem::replace(&mut it.reviewed_stamp, stamp);
        it.review_mark.replace((covered, mark))
    });
    Ok(match earlier {
        Some((stamp, Mark::Finished)) => stamp,
        Some((stamp, Mark::Pending(event))) if event.is_done()? => stamp,
        _ => FINISHED,
    })
}

impl State {
    pub(super) fn note_spill(&mut self, idle_time: Duration, is_captured: bool) {
        self.review.busiest = self.review.busiest.max(self.spilled_live());
        self.review.has_surplus = false;
        self.review.is_barred |= is_captured;
        if self.review.due.is_none() {
            self.schedule_review(idle_time);
            let due = self.review.due;
            self.shards.iter().for_each(|shard| shard.state.with(|state| state.review_due = due));
        }
    }

    fn schedule_review(&mut self, after: Duration) {
        self.review.due = Instant::now().checked_add(after).filter(|_| self.pages().spilled() > 0);
    }

    fn release_idle_host_pages(&mut self) -> Result<()> {
        let shards = self.shards.to_vec();
        for shard in &shards {
            let idle = take_safe(shard, Class::Spilled, Pick::Movable, None)?;
            self.release_host_pages_of(shard, idle)?;
        }
        let is_spilled =
            |state: &Self, start| state.table.map().around(start).class == Class::Spilled;
        self.release_unowned(HostPages::Release, &|state, range| is_spilled(state, range.start))
    }

    /// Releases the pages in finished ranges that were taken from a shard, which gets the rest back.
    fn release_host_pages_of(&mut self, shard: &Shard, idle: Vec<Extent>) -> Result<()> {
        let release = |extent| {
            let (rest, released) = self.release_pages_of(extent, HostPages::Release);
            give(shard, Class::Spilled, rest);
            released
        };
        // Each range must go back to the heap, also after a failure.
        idle.into_iter().map(release).fold(Ok(()), Result::and)
    }
}
