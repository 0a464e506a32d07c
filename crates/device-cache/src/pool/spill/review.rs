//! Returning host pages that have long been idle.
//!
//! After a spike all requests may be hits, and no thread of ours runs. So while a pool has host pages,
//! each shard knows when the next review is due, and sends its first request after that to the pool.

use std::time::{Duration, Instant};

use gpu_sys::Result;
use vramp_placement::policy::Backing;
use vramp_placement::{Class, Pick};

use crate::pool::exchange::{give, take_safe};
use crate::pool::miss::Miss;
use crate::pool::trim::HostPages;
use crate::pool::{Pool, State};
use crate::request::MayBlock;

/// What a pool knows of the use of its host pages.
#[derive(Debug, Default)]
pub(in crate::pool) struct Review {
    due: Option<Instant>,
    /// The most bytes that a spill has left live on the host since the last review.
    busiest: u64,
    /// Set once a graph that the pool cannot see may name a host page, until a trim has released them all.
    pub is_barred: bool,
}

impl Pool {
    /// Releases the idle host pages, if a review is due and finds that most of them have not been needed.
    pub(in crate::pool) fn review_host_pages(&self, miss: &Miss<'_>) -> Result<()> {
        let Some(spill) = &self.group.spill else { return Ok(()) };
        let mut state = self.state();
        if state.review.due.is_none_or(|due| Instant::now() < due) {
            // The shard may be newer than the last spill.
            miss.shard.state.with(|it| it.review_due = state.review.due);
            return Ok(());
        }
        let busiest = std::mem::take(&mut state.review.busiest);
        let is_surplus = state.pages().spilled() > 2 * busiest && state.has_idle_host_page();
        state.schedule_review(self.idle_time(spill));
        if !is_surplus || state.review.is_barred || self.device.has_open_capture() {
            return Ok(());
        }
        if self.config.keeps_addresses() {
            // Only a wait for the whole device shows that nothing uses them any more.
            drop(state);
            if miss.asked.may_block == MayBlock::No
                || self.device.frees_are_held_off()
                || !self.wait_for_work(self.deadline())?
            {
                return Ok(());
            }
            state = self.state();
        }
        let released = state.release_idle_host_pages();
        state.schedule_review(self.idle_time(spill));
        released
    }
}

impl State {
    pub(super) fn note_spill(&mut self, idle_time: Duration, is_captured: bool) {
        self.review.busiest = self.review.busiest.max(self.spilled_live());
        self.review.is_barred |= is_captured;
        if self.review.due.is_none() {
            self.schedule_review(idle_time);
        }
    }

    fn schedule_review(&mut self, after: Duration) {
        let due = Instant::now().checked_add(after).filter(|_| self.pages().spilled() > 0);
        self.review.due = due;
        self.shards.iter().for_each(|shard| shard.state.with(|state| state.review_due = due));
    }

    fn release_idle_host_pages(&mut self) -> Result<()> {
        if self.table.is_being_copied() {
            return Ok(());
        }
        for shard in self.shards.clone() {
            let idle = take_safe(&shard, Class::Spilled, Pick::Movable, None)?;
            let release = |extent| {
                let (rest, released) = self.release_pages_of(extent, HostPages::Release);
                give(&shard, Class::Spilled, rest);
                released
            };
            // Each range must go back to the heap, also after a failure.
            idle.into_iter().map(release).fold(Ok(()), Result::and)?;
        }
        let is_spilled =
            |state: &Self, start| state.table.map().around(start).class == Class::Spilled;
        self.release_unowned(HostPages::Release, &|state, range| is_spilled(state, range.start))
    }
}
