//! Which work is ordered before which, and who last touched each physical byte.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

/// The first `count` pieces of work on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    pub stream: u64,
    pub count: u64,
}

/// The latest point of each stream that something is ordered after.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Clock(BTreeMap<u64, u64>);

impl Clock {
    pub fn covers(&self, point: Point) -> bool {
        self.0.get(&point.stream).is_some_and(|&count| count >= point.count)
    }

    pub fn include(&mut self, point: Point) {
        let count = self.0.entry(point.stream).or_default();
        *count = point.count.max(*count);
    }

    pub fn join(&mut self, other: &Clock) {
        other.points().for_each(|point| self.include(point));
    }

    pub fn forget_covered_by(&mut self, other: &Clock) {
        self.0.retain(|&stream, &mut count| !other.covers(Point { stream, count }));
    }

    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.0.iter().map(|(&stream, &count)| Point { stream, count })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// The last write to each physical byte, and the reads since.
#[derive(Default)]
pub(super) struct History {
    writes: RangeMap<u64, Point>,
    reads: RangeMap<u64, Clock>,
}

impl History {
    /// Records an access, and returns an earlier one that conflicts and is not `ordered` before it.
    pub fn record(
        &mut self,
        range: Range<u64>,
        access: Access,
        now: Point,
        ordered: impl Fn(Point) -> bool,
    ) -> Option<Point> {
        let unordered = |point: &Point| !ordered(*point);
        let writer = self.writes.overlapping(&range).map(|(_, &point)| point).find(unordered);
        if access == Access::Write {
            let reader = self
                .reads
                .overlapping(&range)
                .flat_map(|(_, clock)| clock.points())
                .find(unordered);
            self.reads.remove(range.clone());
            self.writes.insert(range, now);
            return writer.or(reader);
        }
        let unread = self.reads.gaps(&range).map(|gap| (gap, Clock::default()));
        let read = self.reads.overlapping(&range).map(|(part, clock)| {
            (part.start.max(range.start)..part.end.min(range.end), clock.clone())
        });
        for (part, mut readers) in unread.chain(read).collect::<Vec<_>>() {
            readers.include(now);
            self.reads.insert(part, readers);
        }
        writer
    }

    pub fn forget(&mut self, range: Range<u64>) {
        self.writes.remove(range.clone());
        self.reads.remove(range);
    }
}
