//! Telling the idle memory that a trim can return from that which it cannot.

use std::ops::Range;

use rangemap::RangeSet;

use crate::heap::Heap;
use crate::holes::Hole;
use crate::page_map::{Location, PageMap};
use crate::request::{ByClass, Class};

/// The free ranges of a pool that could be part of an idle page, whichever heaps hold them.
#[derive(Debug, Default)]
pub struct IdleRanges(Vec<(Class, Range<u64>)>);

/// A number of free ranges, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holes {
    /// How many they are.
    pub count: u64,
    /// Their bytes.
    pub bytes: u64,
}

impl IdleRanges {
    /// Adds those of `heaps`.
    pub fn add(&mut self, heaps: &ByClass<Heap>) {
        for (class, heap) in Class::ALL.into_iter().zip(&heaps.0) {
            self.0.extend(heap.movable_ranges().map(|it| (class, it.range())));
        }
    }

    /// The pages that lie wholly in them.
    pub fn pages<P, A>(&self, map: &PageMap<P, A>) -> RangeSet<u64> {
        let idle: RangeSet<_> = self.0.iter().map(|(_, range)| range.clone()).collect();
        idle.into_iter().flat_map(|range| map.within(range)).collect()
    }

    /// The bytes of those that are at `location`.
    pub fn bytes_at<P, A>(&self, map: &PageMap<P, A>, location: Location) -> u64 {
        self.pages(map).into_iter().map(|range| map.bytes_within(range, location)).sum()
    }

    /// Takes from `holes` what lies in such pages.
    pub fn subtract_pages<P, A>(&self, map: &PageMap<P, A>, holes: &mut ByClass<Holes>) {
        let pages = self.pages(map);
        for (class, range) in &self.0 {
            let outside: u64 = pages.gaps(range).map(|gap| gap.size()).sum();
            holes[*class].bytes -= range.size() - outside;
            holes[*class].count -= u64::from(outside == 0);
        }
    }
}

impl ByClass<Holes> {
    /// Adds all free ranges of `heaps`.
    pub fn count(&mut self, heaps: &ByClass<Heap>) {
        for (holes, heap) in self.0.iter_mut().zip(&heaps.0) {
            holes.count += heap.free_ranges(0).count() as u64;
            holes.bytes += heap.free_len();
        }
    }
}
