//! The virtual addresses that nothing has taken.

use std::collections::BTreeMap;
use std::ops::Range;

const ALL: Range<u64> = 0x1000_0000_0000..0x7000_0000_0000;

/// The *gaps* between taken ranges. No two gaps touch. Each map gives a gap's end by its start.
pub(super) struct Addresses {
    gaps: BTreeMap<u64, u64>,
    /// The same gaps by the base-2 logarithm of their length, so that a search skips short ones.
    bins: [BTreeMap<u64, u64>; ALL.end.ilog2() as usize + 1],
}

fn bin_of(len: u64) -> usize {
    len.checked_ilog2().unwrap_or(0) as usize
}

impl Addresses {
    pub fn new() -> Self {
        let bins = std::array::from_fn(|_| BTreeMap::new());
        let mut addresses = Self { gaps: BTreeMap::new(), bins };
        addresses.add_gap(ALL);
        addresses
    }

    /// The lowest addresses that fit, so that freed ones recur.
    pub fn find(&self, len: u64, align: u64) -> Option<u64> {
        let fit = |(start, end): (&u64, &u64)| {
            let start = start.next_multiple_of(align);
            (end.saturating_sub(start) >= len).then_some(start)
        };
        // Long gaps go first. They fit at once, and so bound the search of those that may not.
        let mut lowest = None;
        for bin in self.bins.iter().skip(bin_of(len)).rev().filter(|bin| !bin.is_empty()) {
            let mut lower = bin.iter().take_while(|&(&start, _)| start < lowest.unwrap_or(ALL.end));
            lowest = lower.find_map(fit).or(lowest);
        }
        lowest
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.gap_around(&range).is_some()
    }

    /// `range` must be free.
    pub fn take(&mut self, range: Range<u64>) {
        let gap = self.gap_around(&range).expect("only free addresses are taken");
        self.remove_gap(gap.clone());
        self.add_gap(gap.start..range.start);
        self.add_gap(range.end..gap.end);
    }

    /// `range` must have been taken.
    pub fn give_back(&mut self, range: Range<u64>) {
        let mut joined = range.clone();
        let mut nearest = self.gaps.range(..=range.end).rev().map(|(&start, &end)| start..end);
        for gap in [nearest.next(), nearest.next()].into_iter().flatten() {
            if gap.end >= range.start {
                joined = joined.start.min(gap.start)..joined.end.max(gap.end);
                self.remove_gap(gap);
            }
        }
        self.add_gap(joined);
    }

    fn gap_around(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (&start, &end) = self.gaps.range(..=range.start).next_back()?;
        (range.end <= end).then_some(start..end)
    }

    fn add_gap(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.gaps.insert(gap.start, gap.end);
            self.bins[bin_of(gap.end - gap.start)].insert(gap.start, gap.end);
        }
    }

    fn remove_gap(&mut self, gap: Range<u64>) {
        self.gaps.remove(&gap.start);
        self.bins[bin_of(gap.end - gap.start)].remove(&gap.start);
    }
}

#[cfg(test)]
mod tests {
    use rangemap::RangeSet;

    use super::*;

    #[test]
    fn it_finds_what_a_walk_through_every_gap_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut addresses, mut taken, mut live) = (Addresses::new(), RangeSet::new(), Vec::new());
        for _ in 0..5000 {
            let (longest, align) = (1 << random.u32(..12), 1 << random.u32(..8));
            let len = random.u64(1..=longest);
            let aligned = |gap: Range<u64>| gap.start.next_multiple_of(align)..gap.end;
            let fitting = taken.gaps(&ALL).map(aligned).find(|gap| gap.start + len <= gap.end);
            let start = fitting.unwrap().start;
            assert_eq!(addresses.find(len, align), Some(start));
            addresses.take(start..start + len);
            taken.insert(start..start + len);
            live.push(start..start + len);
            while live.len() > random.usize(200..400) {
                let range = live.swap_remove(random.usize(..live.len()));
                assert!(!addresses.is_free(range.clone()));
                addresses.give_back(range.clone());
                assert!(addresses.is_free(range.clone()));
                taken.remove(range);
            }
        }
        live.into_iter().for_each(|range| addresses.give_back(range));
        assert_eq!(addresses.find(ALL.end - ALL.start, 1), Some(ALL.start));
    }

    #[test]
    fn nothing_lies_outside_the_address_space() {
        let addresses = Addresses::new();
        assert_eq!(addresses.find(ALL.end - ALL.start + 1, 1), None);
        assert_eq!(addresses.find(u64::MAX, 1), None);
        assert!(!addresses.is_free(0..512) && !addresses.is_free(ALL.end - 1..ALL.end + 1));
    }
}
