//! Which stream of a capture may reuse which freed bytes.
//!
//! No work of a capture has run, so only the waits between its streams order anything. Each stream
//! is a *lane* with a vector clock.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_sys::StreamId;
use rangemap::RangeMap;

/// A lane's work up to a stamp. A stream that cannot be named has no lane, and nothing follows it.
pub(super) type Point = (Option<StreamId>, u64);

const FIRST_STAMP: u64 = 1;

#[derive(Default)]
pub(super) struct Lanes {
    /// For each lane, the stamp of each lane that its next work follows. Its own is its clock.
    clocks: BTreeMap<StreamId, BTreeMap<StreamId, u64>>,
    /// The work that last used what was freed during the capture.
    busy: RangeMap<u64, Vec<Point>>,
}

impl Lanes {
    /// A stamp for what `lane` has been given so far.
    pub fn now(&mut self, lane: StreamId) -> u64 {
        self.clock(lane)[&lane]
    }

    pub fn all_now(&self) -> Vec<Point> {
        self.clocks.iter().map(|(&lane, clock)| (Some(lane), clock[&lane])).collect()
    }

    pub fn note_wait(&mut self, later: StreamId, earlier: StreamId) {
        let followed = self.clock(earlier).clone();
        self.clock(earlier).entry(earlier).and_modify(|stamp| *stamp += 1);
        for (lane, stamp) in followed {
            let known = self.clock(later).entry(lane).or_default();
            *known = stamp.max(*known);
        }
    }

    pub fn note_free(&mut self, range: Range<u64>, after: Vec<Point>) {
        self.busy.insert(range, after);
    }

    /// The parts of a free range that `lane` may use, in order.
    pub fn usable(&self, lane: StreamId, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let clock = self.clocks.get(&lane);
        let follows = move |&(other, stamp): &Point| {
            other.and_then(|other| clock?.get(&other)).is_some_and(|&known| known >= stamp)
        };
        let barred = (self.busy.overlapping(range.clone()))
            .filter(move |(_, after)| !after.iter().all(follows))
            .map(|(barred, _)| barred.clone());
        let mut at = range.start;
        barred.chain(std::iter::once(range.end..range.end)).filter_map(move |barred| {
            let part = at..barred.start;
            at = barred.end;
            (part.start < part.end).then_some(part)
        })
    }

    fn clock(&mut self, lane: StreamId) -> &mut BTreeMap<StreamId, u64> {
        self.clocks.entry(lane).or_insert_with(|| [(lane, FIRST_STAMP)].into())
    }
}
