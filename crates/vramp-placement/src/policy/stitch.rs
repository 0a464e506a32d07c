//! Choosing holes that an alias mapping can show side by side.
//!
//! Pages map whole, so holes can be joined only at page boundaries. The first piece may still
//! begin inside a page, and the last may end inside one. Such parts of pages are the only idle
//! memory that cannot always be used, so each plan uses up two of them where it can.

use std::cmp::Reverse;
use std::ops::Range;

use crate::holes::Hole;

/// A free range that touches or crosses a page boundary.
#[derive(Clone, Debug)]
struct Joinable {
    /// The bytes before its first boundary.
    head: Range<u64>,
    /// Its whole pages.
    pages: Range<u64>,
    /// The bytes after its last boundary.
    tail: Range<u64>,
}

impl Joinable {
    fn new(range: Range<u64>, page_around: impl Fn(u64) -> Range<u64>) -> Option<Self> {
        let (first, last) = (page_around(range.start), page_around(range.end - 1));
        let start = if first.start == range.start { first.start } else { first.end };
        let end = if last.end == range.end { last.end } else { last.start };
        (start <= end).then_some(Self {
            head: range.start..start,
            pages: start..end,
            tail: end..range.end,
        })
    }
}

/// Parts of holes that add up to a request.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Plan {
    /// In the order in which an alias shows them.
    pub pieces: Vec<Range<u64>>,
    /// How many pages that maps.
    pub pages: u64,
    /// The bytes that the pieces lack.
    pub missing: u64,
}

impl Plan {
    /// Appends as much of `range`, which lies in one page, as is missing.
    fn take(&mut self, range: Range<u64>) {
        let end = range.end.min(range.start + self.missing);
        match self.pieces.last_mut() {
            _ if end == range.start => return,
            Some(last) if last.end == range.start => last.end = end,
            _ => self.pieces.push(range.start..end),
        }
        self.pages += 1;
        self.missing -= end - range.start;
    }
}

/// Takes the longest head, whole pages from the longest holes, and the shortest tail that completes
/// `len` bytes. `page_around` gives the page that holds an address.
pub(super) fn plan(
    holes: impl Iterator<Item = Range<u64>>,
    len: u64,
    page_around: impl Fn(u64) -> Range<u64> + Copy,
) -> Plan {
    let mut holes = Vec::from_iter(holes.filter_map(|hole| Joinable::new(hole, page_around)));
    holes.sort_by_key(|hole| Reverse(hole.pages.size()));
    let mut plan = Plan { missing: len, ..Plan::default() };
    let heads = holes.iter().map(|hole| hole.head.clone());
    plan.take(heads.min_by_key(|head| Reverse(head.size())).unwrap_or_default());

    let mut ends = Vec::from_iter(holes.iter().map(|hole| hole.tail.clone()));
    let longest_tail = ends.iter().map(Hole::size).max().unwrap_or(0);
    let mut pages = holes.iter().flat_map(|hole| {
        let page_at = move |at| (at < hole.pages.end).then(|| page_around(at));
        std::iter::successors(page_at(hole.pages.start), move |page| page_at(page.end))
    });
    while plan.missing > longest_tail
        && let Some(page) = pages.next()
    {
        if page.size() > plan.missing {
            ends.push(page);
            break;
        }
        plan.take(page);
    }
    let shortest_that_completes = |end: &Range<u64>| match end.size().checked_sub(plan.missing) {
        Some(left_over) => (0, left_over),
        None => (plan.missing - end.size(), 0),
    };
    let last = ends.into_iter().min_by_key(shortest_that_completes);
    plan.take(last.unwrap_or_default());
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan_with_pages_of_100(holes: &[(u64, u64)], len: u64) -> (Vec<(u64, u64)>, u64) {
        let page_around = |at: u64| at / 100 * 100..at / 100 * 100 + 100;
        let plan = plan(holes.iter().map(|&(start, end)| start..end), len, page_around);
        (plan.pieces.iter().map(|piece| (piece.start, piece.end)).collect(), plan.missing)
    }

    #[test]
    fn the_longest_head_goes_first_and_the_longest_tail_last() {
        let holes = [(90, 380), (410, 605), (790, 910)];
        let all = vec![(410, 500), (100, 300), (500, 600), (800, 900), (300, 380)];
        assert_eq!(plan_with_pages_of_100(&holes, 570), (all.clone(), 0));
        assert_eq!(plan_with_pages_of_100(&holes, 571), (all, 1));
    }

    #[test]
    fn no_more_holes_are_used_than_needed() {
        let holes = [(0, 300), (400, 600), (700, 800)];
        assert_eq!(plan_with_pages_of_100(&holes, 450), (vec![(0, 300), (400, 550)], 0));
    }

    #[test]
    fn the_shortest_tail_that_is_enough_spares_a_whole_page() {
        let holes = [(0, 200), (300, 400), (500, 590), (600, 640), (700, 720)];
        assert_eq!(plan_with_pages_of_100(&holes, 230), (vec![(0, 200), (600, 630)], 0));
    }

    #[test]
    fn a_hole_inside_one_page_is_of_no_use() {
        assert_eq!(plan_with_pages_of_100(&[(10, 90), (110, 190)], 100), (vec![], 100));
    }
}
