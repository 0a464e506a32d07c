//! Which stream of a capture may reuse which freed bytes.
//!
//! No work of a capture has run, so only the waits between its streams order anything. Each stream
//! has a vector clock, and freed bytes remember the clocks of the streams that used them.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_sys::StreamId;
use rangemap::RangeMap;

/// A stream's captured work up to a stamp. Nothing follows that of a stream which cannot be named.
pub(crate) type CapturedWork = (Option<StreamId>, u64);

const FIRST_STAMP: u64 = 1;

#[derive(Default)]
pub(crate) struct CaptureClocks {
    /// For each stream, the stamp of each stream that its next work follows. Its own is its clock.
    clocks: BTreeMap<StreamId, BTreeMap<StreamId, u64>>,
    /// The work that last used what was freed during the capture.
    busy: RangeMap<u64, Vec<CapturedWork>>,
}

impl CaptureClocks {
    /// A stamp for what `stream` has been given so far.
    pub fn now(&mut self, stream: StreamId) -> u64 {
        self.clock(stream)[&stream]
    }

    pub fn all_now(&self) -> Vec<CapturedWork> {
        self.clocks.iter().map(|(&stream, clock)| (Some(stream), clock[&stream])).collect()
    }

    pub fn note_wait(&mut self, later: StreamId, earlier: StreamId) {
        let followed = self.clock(earlier).clone();
        self.clock(earlier).entry(earlier).and_modify(|stamp| *stamp += 1);
        for (stream, stamp) in followed {
            let known = self.clock(later).entry(stream).or_default();
            *known = stamp.max(*known);
        }
    }

    pub fn note_free(&mut self, range: Range<u64>, after: Vec<CapturedWork>) {
        self.busy.insert(range, after);
    }

    /// The parts of a free range that `stream` may use, in order.
    pub fn usable(&self, stream: StreamId, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let clock = self.clocks.get(&stream);
        let follows = move |&(other, stamp): &CapturedWork| {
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

    fn clock(&mut self, stream: StreamId) -> &mut BTreeMap<StreamId, u64> {
        self.clocks.entry(stream).or_insert_with(|| [(stream, FIRST_STAMP)].into())
    }
}
