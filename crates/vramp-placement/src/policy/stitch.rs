//! Choosing holes that an alias mapping can show side by side.
//!
//! Pages map whole, so holes can be joined only at page boundaries. The first piece may still
//! begin inside a page, and the last may end inside one.

use std::ops::Range;

/// A free range that touches or crosses a page boundary.
#[derive(Clone, Debug)]
pub(super) struct Joinable {
    /// The bytes before its first boundary.
    head: u64,
    /// Its whole pages.
    pages: Range<u64>,
    /// The bytes after its last boundary.
    tail: u64,
}

impl Joinable {
    /// `page_around` gives the page that holds an address of the range.
    pub fn new(range: Range<u64>, page_around: impl Fn(u64) -> Range<u64>) -> Option<Self> {
        let (first, last) = (page_around(range.start), page_around(range.end - 1));
        let start = if first.start == range.start { first.start } else { first.end };
        let end = if last.end == range.end { last.end } else { last.start };
        (start <= end).then(|| Self {
            head: start - range.start,
            pages: start..end,
            tail: range.end - end,
        })
    }

    fn len(&self) -> u64 {
        self.head + self.pages_len() + self.tail
    }

    fn pages_len(&self) -> u64 {
        self.pages.end - self.pages.start
    }
}

/// The two highest values offered, each with the index of its hole.
#[derive(Default)]
struct BestTwo([Option<(u64, usize)>; 2]);

impl BestTwo {
    fn offer(&mut self, value: u64, index: usize) {
        let [first, second] = &mut self.0;
        *second = Some((value, index)).max(*second);
        if second > first {
            std::mem::swap(first, second);
        }
    }

    fn iter(&self) -> impl Iterator<Item = (u64, usize)> {
        self.0.iter().copied().flatten()
    }
}

/// Pieces of as few holes as add up to exactly `len`, in order; or else the bytes that are missing.
pub(super) fn plan(mut holes: Vec<Joinable>, len: u64) -> Result<Vec<Range<u64>>, u64> {
    holes.sort_by_key(|hole| std::cmp::Reverse(hole.len()));
    let (mut heads, mut tails) = (BestTwo::default(), BestTwo::default());
    let (mut whole_pages, mut usable) = (0, 0);
    for (index, hole) in holes.iter().enumerate() {
        whole_pages += hole.pages_len();
        heads.offer(hole.head, index);
        tails.offer(hole.tail, index);
        let pairs = heads.iter().flat_map(|head| tails.iter().map(move |tail| (head, tail)));
        let ends = pairs
            .filter(|((_, first), (_, last))| first != last)
            .map(|((head, first), (tail, last))| (head + tail, first, last))
            .max();
        usable = whole_pages + ends.map_or(hole.head.max(hole.tail), |(partial, ..)| partial);
        if usable >= len {
            let (first, last) = ends.map_or((0, 0), |(_, first, last)| (first, last));
            return Ok(pieces(&holes[..=index], first, last, len));
        }
    }
    Err(len - usable)
}

fn pieces(holes: &[Joinable], first: usize, last: usize, len: u64) -> Vec<Range<u64>> {
    let middle = (0..holes.len()).filter(|index| ![first, last].contains(index));
    let order = [first].into_iter().chain(middle).chain((first != last).then_some(last));
    let mut left = len;
    let piece = |index: usize| {
        let Joinable { head, pages, tail } = &holes[index];
        let start = pages.start - if index == first { *head } else { 0 };
        let end = (pages.end + if index == last { *tail } else { 0 }).min(start + left);
        left -= end - start;
        start..end
    };
    order.map(piece).filter(|piece| !piece.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan_with_pages_of_100(holes: &[(u64, u64)], len: u64) -> Result<Vec<Range<u64>>, u64> {
        let page_around = |at: u64| at / 100 * 100..at / 100 * 100 + 100;
        plan(
            holes
                .iter()
                .filter_map(|&(start, end)| Joinable::new(start..end, page_around))
                .collect(),
            len,
        )
    }

    #[test]
    fn the_longest_head_goes_first_and_the_longest_tail_last() {
        let holes = [(90, 380), (410, 605), (790, 910)];
        assert_eq!(plan_with_pages_of_100(&holes, 570), Ok(vec![410..600, 800..900, 100..380]));
        assert_eq!(plan_with_pages_of_100(&holes, 571), Err(1));
    }

    #[test]
    fn no_more_holes_are_used_than_needed() {
        let holes = [(0, 300), (400, 600), (700, 800)];
        assert_eq!(plan_with_pages_of_100(&holes, 450), Ok(vec![400..600, 0..250]));
    }

    #[test]
    fn a_hole_inside_one_page_is_of_no_use() {
        assert_eq!(plan_with_pages_of_100(&[(10, 90), (110, 190)], 100), Err(100));
    }
}
