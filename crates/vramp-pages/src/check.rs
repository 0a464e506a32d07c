//! The invariants of a page table.

use std::ops::Range;

use vramp_placement::Location;
use vramp_placement::policy::Backing;

use crate::table::PageTable;

/// The error names the invariant that is broken.
pub type Checked<T = ()> = Result<T, String>;

/// An error with the text `otherwise`, unless the invariant holds.
pub fn require(holds: bool, otherwise: &str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl PageTable {
    /// Checks its invariants. `spans` are all the addresses that its pool accounts for, free or not.
    pub fn check(&self, spans: Vec<Range<u64>>) -> Checked {
        let map = self.map();
        let bytes: u64 = map.pages().map(|page| page.range.end - page.range.start).sum();
        require(map.reserved() + map.spilled() == bytes, "reserved bytes are miscounted")?;
        let on_host = map.pages().filter(|page| page.location() == Location::Host);
        let on_host: u64 = on_host.map(|page| page.range.end - page.range.start).sum();
        require(map.spilled() == on_host, "spilled bytes are miscounted")?;
        let asleep = map.pages().filter(|page| page.data.is_asleep());
        let asleep: u64 = asleep.map(|page| page.range.end - page.range.start).sum();
        require(self.sleeping_bytes() == asleep, "sleeping bytes are miscounted")?;
        require(map.reserved() <= self.settings.limit, "the limit is exceeded")?;

        let (mut by_page, mut by_alias) = (Vec::new(), Vec::new());
        for page in map.pages() {
            by_page.extend(page.data.aliases.iter().map(|it| (page.range.start, it.alias)));
        }
        for alias in &map.aliases.list {
            by_alias.extend(alias.pages.iter().map(|&page| (page, alias.addresses.start)));
        }
        by_page.sort_unstable();
        by_alias.sort_unstable();
        require(by_page == by_alias, "pages and aliases disagree about their mappings")?;
        let usable = map.within(0..u64::MAX).collect();
        require(
            joined(spans)? == joined(usable)?,
            "the pool does not hold exactly its usable pages",
        )
    }
}

/// The same addresses as maximal ranges.
fn joined(mut ranges: Vec<Range<u64>>) -> Checked<Vec<Range<u64>>> {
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
