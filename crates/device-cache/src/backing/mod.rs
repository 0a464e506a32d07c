//! The memory behind a pool, general or private: pages or segments, and the views that join pages.

mod addresses;
pub(crate) mod check;
mod remedy;
pub(crate) mod sizing;
mod stitch;
mod store;
mod views;

use std::ops::Range;

pub(crate) use remedy::{Remedy, Shortfall};
pub(crate) use store::{Growth, Purpose, Store, unless_short};
pub(crate) use views::{Run, ViewUses, Views};

/// `None` means that memory is short, which more effort may mend.
pub(crate) type Attempt<T> = gpu_sys::Result<Option<T>>;

/// Free home addresses. Lists of them are in address order.
pub(crate) trait Gap {
    fn range(&self) -> Range<u64>;

    fn size(&self) -> u64 {
        self.range().end - self.range().start
    }
}

impl Gap for Range<u64> {
    fn range(&self) -> Range<u64> {
        self.clone()
    }
}

impl Gap for vramp_placement::FreeRange {
    fn range(&self) -> Range<u64> {
        self.start..self.end()
    }
}

/// The free parts of `range`, in order.
fn free_within(holes: &[impl Gap], range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let first = holes.partition_point(|hole| hole.range().end <= range.start);
    (holes[first..].iter().map(Gap::range))
        .take_while(move |hole| hole.start < range.end)
        .map(move |hole| hole.start.max(range.start)..hole.end.min(range.end))
}
