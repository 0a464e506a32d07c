//! A model of PyTorch's expandable segments, to compare memory and driver calls with no GPU.
//!
//! Each stream has a segment for small blocks and one for large ones. A block gets the best fit among
//! the mapped free ranges, or else the lowest gap that holds it, whose missing pages are then mapped.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use rangemap::RangeSet;

const ROUNDING: u64 = 512;
const MAX_SMALL: u64 = 1 << 20;
const SMALL_PAGE: u64 = 2 << 20;
const LARGE_PAGE: u64 = 20 << 20;

#[derive(Default)]
pub struct Expandable {
    /// By stream and page size.
    segments: HashMap<(usize, u64), Segment>,
    limit: u64,
    pub reserved: u64,
    pub peak_reserved: u64,
    pub driver_calls: u64,
}

#[derive(Default)]
struct Segment {
    mapped: RangeSet<u64>,
    /// The end of each mapped free range, by its start.
    free: BTreeMap<u64, u64>,
    /// The length and the start of the same.
    by_len: BTreeSet<(u64, u64)>,
    used: RangeSet<u64>,
}

impl Expandable {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    /// The block's offset in its segment, or `None` if it does not fit under the limit.
    pub fn alloc(&mut self, bytes: u64, stream: usize) -> Option<u64> {
        let (size, page) = size_and_page(bytes);
        if let Some(start) = self.segments.entry((stream, page)).or_default().best_fit(size) {
            return Some(start);
        }
        self.grow(size, (stream, page)).or_else(|| {
            self.trim();
            self.grow(size, (stream, page))
        })
    }

    pub fn free(&mut self, start: u64, bytes: u64, stream: usize) {
        let (size, page) = size_and_page(bytes);
        let segment = self.segments.entry((stream, page)).or_default();
        segment.used.remove(start..start + size);
        segment.add_free(start..start + size);
    }

    /// Unmaps and releases every page that is wholly free.
    pub fn trim(&mut self) {
        for (&(_, page), segment) in &mut self.segments {
            for (start, end) in segment.free.clone() {
                let pages = start.next_multiple_of(page)..end / page * page;
                if !pages.is_empty() {
                    segment.remove_free(start);
                    segment.add_free(start..pages.start);
                    segment.add_free(pages.end..end);
                    self.reserved -= pages.end - pages.start;
                    self.driver_calls += 2 * (pages.end - pages.start) / page;
                    segment.mapped.remove(pages);
                }
            }
        }
    }

    fn grow(&mut self, size: u64, key @ (_, page): (usize, u64)) -> Option<u64> {
        let segment = self.segments.get_mut(&key)?;
        let start =
            segment.used.gaps(&(0..u64::MAX)).find(|gap| gap.end - gap.start >= size)?.start;
        let pages = start / page * page..(start + size).next_multiple_of(page);
        let missing: Vec<_> = segment.mapped.gaps(&pages).collect();
        let bytes: u64 = missing.iter().map(|range| range.end - range.start).sum();
        if self.reserved + bytes > self.limit {
            return None;
        }
        segment.mapped.insert(pages);
        missing.into_iter().for_each(|range| segment.add_free(range));
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        // `cuMemCreate` and `cuMemMap` for each page, and one `cuMemSetAccess` for all.
        self.driver_calls += 2 * bytes / page + 1;
        segment.best_fit(size)
    }
}

fn size_and_page(bytes: u64) -> (u64, u64) {
    let size = bytes.next_multiple_of(ROUNDING);
    (size, if size <= MAX_SMALL { SMALL_PAGE } else { LARGE_PAGE })
}

impl Segment {
    fn best_fit(&mut self, size: u64) -> Option<u64> {
        let &(len, start) = self.by_len.range((size, 0)..).next()?;
        self.remove_free(start);
        self.add_free(start + size..start + len);
        self.used.insert(start..start + size);
        Some(start)
    }

    fn add_free(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start == end {
            return;
        }
        if let Some((&below, _)) = self.free.range(..start).next_back().filter(|it| *it.1 == start)
        {
            self.remove_free(below);
            start = below;
        }
        end = self.remove_free(end).unwrap_or(end);
        self.free.insert(start, end);
        self.by_len.insert((end - start, start));
    }

    /// Returns the end of the free range that began there.
    fn remove_free(&mut self, start: u64) -> Option<u64> {
        self.free.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }
}
