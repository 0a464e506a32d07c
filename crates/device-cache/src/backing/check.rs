//! The invariants of a store.

use std::ops::Range;

use super::{Store, Views};

pub(crate) type Outcome<T = ()> = Result<T, String>;

pub(crate) fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl Store {
    /// `spans` are all the addresses that its pool accounts for, free or not.
    pub fn check(&self, views: &Views, spans: Vec<Range<u64>>) -> Outcome {
        let homes: Vec<_> = self.homes_within(0..u64::MAX).collect();
        let (stranded, stranded_bytes) = self.stranded();
        let bytes: u64 = homes.iter().map(|home| home.end - home.start).sum();
        require(self.outstanding() == homes.len() + stranded, "allocations are miscounted")?;
        require(self.reserved() == bytes + stranded_bytes, "reserved bytes are miscounted")?;
        require(self.reserved() <= self.own_capacity(), "the limit is exceeded")?;
        let is_held = |start| homes.binary_search_by_key(&start, |home| home.start).is_ok();
        require(views.mapped_homes().all(is_held), "a view shows a released page")?;
        require(
            joined(spans)? == joined(homes)?,
            "the pool does not hold exactly its store's memory",
        )
    }
}

/// The same addresses as maximal ranges.
fn joined(mut ranges: Vec<Range<u64>>) -> Outcome<Vec<Range<u64>>> {
    ranges.sort_by_key(|range| range.start);
    require(ranges.is_sorted_by(|low, high| low.end <= high.start), "memory has two owners")?;
    ranges.dedup_by(|high, low| {
        let adjacent = low.end == high.start;
        if adjacent {
            low.end = high.end;
        }
        adjacent
    });
    Ok(ranges)
}
