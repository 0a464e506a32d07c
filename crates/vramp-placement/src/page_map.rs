//! Which addresses a pool's pages have.
//!
//! A page keeps its *primary* address for life, and heaps know it by that address alone. Where the
//! device cannot map memory, each plain allocation, a *segment*, counts as one page here.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::alias_budget::AliasBudget;
use crate::aliases::Aliases;
use crate::heap::{Extent, Heap};
use crate::holes::Hole;
use crate::mixed_sizes::MixedSizes;
use crate::pick::Pick;
use crate::request::{ByClass, Class};
use crate::sizing;
use crate::trim_loop::TrimLoop;

/// What a pool's memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Any allocation.
    General,
    /// The same, in a pool that is put to sleep.
    Region,
    /// Graphs, or a framework's pool. A program may have many of these, so they grow in small steps.
    Graphs,
}

/// Whether a page can hold blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    /// It is mapped, and its addresses are in some heap.
    Usable,
    /// The driver has refused to take it back. It is in no heap, and still counts as reserved.
    Stranded,
}

/// Where a page's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// In the device's own memory.
    Device,
    /// In host memory, which the device reaches over the bus.
    Host,
}

impl Location {
    /// Where new pages of that class are made.
    pub fn of_new(class: Class) -> Self {
        if class == Class::Spilled { Self::Host } else { Self::Device }
    }
}

/// One allocation of the driver.
#[derive(Debug)]
pub struct Page<P> {
    /// Its primary addresses.
    pub range: Range<u64>,
    /// The blocks that it was got for.
    pub class: Class,
    /// What the owner of the pages keeps for it.
    pub data: P,
    state: PageState,
    location: Location,
}

impl<P> Page<P> {
    /// Whether it can hold blocks.
    pub fn state(&self) -> PageState {
        self.state
    }

    /// Where its bytes are.
    pub fn location(&self) -> Location {
        self.location
    }
}

/// A pool's pages and aliases, each with data of their owner's.
#[derive(Debug)]
pub struct PageMap<P, A> {
    /// What the pool is for.
    pub purpose: Purpose,
    /// The driver's unit of mapping, or `None` for a pool of segments.
    pub granule: Option<u64>,
    /// Whether a graph may have recorded any alias, so that none is evicted to make another.
    pub keeps_aliases: bool,
    /// The alias mappings.
    pub aliases: Aliases<A>,
    /// Reserved addresses at which no page lies. Each class has ranges of its own.
    pub vacant: ByClass<RangeSet<u64>>,
    /// The highest [`reserved`](Self::reserved).
    pub peak_reserved: u64,
    /// The highest [`spilled`](Self::spilled).
    pub peak_spilled: u64,
    /// Whether small blocks have taken memory from large ones.
    pub(crate) has_lent_to_small: bool,
    /// The pool's count of allocations at the last miss.
    pub(crate) allocations_at_miss: u64,
    pub(crate) alias_budget: AliasBudget,
    pub(crate) mixed_sizes: MixedSizes,
    pub(crate) trim_loop: TrimLoop,
    pages: BTreeMap<u64, Page<P>>,
    bytes_by_class: ByClass<u64>,
    spilled: u64,
    stranded: usize,
    /// No page that it has had was longer.
    longest_page: u64,
}

impl<P, A> PageMap<P, A> {
    /// A map with no pages and no addresses.
    pub fn new(purpose: Purpose, granule: Option<u64>, keeps_aliases: bool) -> Self {
        Self {
            purpose,
            granule,
            keeps_aliases,
            aliases: Aliases::default(),
            vacant: ByClass::default(),
            peak_reserved: 0,
            peak_spilled: 0,
            has_lent_to_small: false,
            allocations_at_miss: 0,
            alias_budget: AliasBudget::default(),
            mixed_sizes: MixedSizes::default(),
            trim_loop: TrimLoop::default(),
            pages: BTreeMap::new(),
            bytes_by_class: ByClass::default(),
            spilled: 0,
            stranded: 0,
            longest_page: sizing::MAX_PAGE,
        }
    }

    /// Whether it holds mapped pages, and not segments.
    pub fn has_pages(&self) -> bool {
        self.granule.is_some()
    }

    /// The bytes of the pages on the device.
    pub fn reserved(&self) -> u64 {
        self.bytes_by_class.0.iter().sum::<u64>() - self.spilled
    }

    /// The bytes of those on the host.
    pub fn spilled(&self) -> u64 {
        self.spilled
    }

    /// How many pages there are.
    pub fn count(&self) -> usize {
        self.pages.len()
    }

    /// Whether any is [stranded](PageState::Stranded).
    pub fn has_stranded(&self) -> bool {
        self.stranded > 0
    }

    /// All pages, in address order.
    pub fn pages(&self) -> impl Iterator<Item = &Page<P>> {
        self.pages.values()
    }

    /// The addresses of the usable pages that lie wholly in `range`.
    pub fn within(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.usable_within(range).map(|page| page.range.clone())
    }

    /// Those of them that are at `location`.
    pub fn within_at(
        &self,
        range: Range<u64>,
        location: Location,
    ) -> impl Iterator<Item = Range<u64>> {
        let pages = self.usable_within(range).filter(move |page| page.location == location);
        pages.map(|page| page.range.clone())
    }

    /// Their bytes.
    pub fn bytes_within(&self, range: Range<u64>, location: Location) -> u64 {
        self.within_at(range, location).map(|page| page.size()).sum()
    }

    /// The last of the usable pages in `range`, as few as add up to `bytes`.
    pub fn last_within(&self, range: Range<u64>, bytes: u64) -> Vec<Range<u64>> {
        let last_first = self.within(range).rev().scan(0, |sum, page| {
            let is_needed = *sum < bytes;
            *sum += page.size();
            is_needed.then_some(page)
        });
        let mut pages = Vec::from_iter(last_first);
        pages.reverse();
        pages
    }

    /// The page that holds `ptr`.
    ///
    /// # Panics
    /// If `ptr` lies before all pages.
    pub fn around(&self, ptr: u64) -> &Page<P> {
        self.pages.range(..=ptr).next_back().expect("heaps hold only the addresses of pages").1
    }

    /// The primary addresses of the bytes at `addresses`, and the data of the alias that those lie in.
    pub fn primary_ranges(&self, addresses: Range<u64>) -> (Vec<Range<u64>>, Option<A>)
    where
        A: Clone,
    {
        let run = self.aliases.run_at(&addresses);
        run.map_or_else(|| (vec![addresses], None), |run| (run.pieces, Some(run.alias)))
    }

    /// The page that begins at `start`.
    pub fn get_mut(&mut self, start: u64) -> Option<&mut Page<P>> {
        self.pages.get_mut(&start)
    }

    /// Adds a usable page.
    pub fn insert(&mut self, range: Range<u64>, class: Class, data: P) {
        self.vacant[class].remove(range.clone());
        let (state, location) = (PageState::Usable, Location::of_new(class));
        self.bytes_by_class[class] += range.size();
        self.spilled += if location == Location::Host { range.size() } else { 0 };
        self.peak_reserved = self.peak_reserved.max(self.reserved());
        self.peak_spilled = self.peak_spilled.max(self.spilled);
        self.longest_page = self.longest_page.max(range.size());
        self.trim_loop.note_growth(self.reserved());
        self.pages.insert(range.start, Page { range, class, data, state, location });
    }

    /// Notes that the host page at `start` has been replaced by one on the device. It keeps its class.
    pub fn move_to_device(&mut self, start: u64) {
        if let Some(page) = self.pages.get_mut(&start).filter(|it| it.location == Location::Host) {
            page.location = Location::Device;
            self.spilled -= page.range.size();
            self.peak_reserved = self.peak_reserved.max(self.reserved());
        }
    }

    /// Whether any page has been moved so, and still has that class.
    pub fn has_moved_pages(&self) -> bool {
        self.bytes_by_class[Class::Spilled] > self.spilled
    }

    /// Takes those of them that are idle out of `heap`, and makes them pages for large blocks.
    pub fn adopt_moved_pages(&mut self, heap: &mut Heap) -> Vec<Extent> {
        let mut adopted = Vec::new();
        for extent in Pick::Movable.take(heap, u64::MAX) {
            let whole = extent.start..extent.start + extent.len;
            let pages = Vec::from_iter(self.within_at(whole, Location::Device));
            extent.without(&pages).into_iter().for_each(|rest| heap.attach(rest));
            for range in pages {
                self.pages.entry(range.start).and_modify(|page| page.class = Class::Large);
                self.bytes_by_class[Class::Spilled] -= range.size();
                self.bytes_by_class[Class::Large] += range.size();
                adopted.push(Extent { start: range.start, len: range.size(), ..extent });
            }
        }
        adopted
    }

    /// Marks the page at `start` as stranded, and says whether it was usable.
    pub fn strand(&mut self, start: u64) -> bool {
        let usable = self.pages.get_mut(&start).filter(|it| it.state == PageState::Usable);
        self.stranded += usize::from(usable.is_some());
        usable.map(|page| page.state = PageState::Stranded).is_some()
    }

    /// Whether a page has any of these addresses.
    pub fn has_any_of(&self, range: Range<u64>) -> bool {
        self.pages.range(..range.end).next_back().is_some_and(|(_, it)| it.range.end > range.start)
    }

    /// Removes the page at `start`, whose addresses become vacant.
    pub fn remove(&mut self, start: u64) -> Option<Page<P>> {
        let page = self.pages.remove(&start)?;
        self.bytes_by_class[page.class] -= page.range.size();
        match page.location {
            Location::Device => self.trim_loop.note_release(page.range.size()),
            Location::Host => self.spilled -= page.range.size(),
        }
        self.stranded -= usize::from(page.state == PageState::Stranded);
        if self.has_pages() {
            self.vacant[page.class].insert(page.range.clone());
        }
        Some(page)
    }

    /// How many vacant addresses follow from `start` on.
    pub fn vacant_from(&self, class: Class, start: u64) -> u64 {
        self.vacant[class].get(&start).map_or(0, |range| range.end - start)
    }

    /// Tells the policy that a trim has just ended, with `live` bytes in use on the device.
    pub fn note_trim(&mut self, live: u64) {
        self.trim_loop.note_idle_after_trim(self.reserved().saturating_sub(live));
    }

    /// A hole of this length holds a whole page, wherever it begins.
    pub fn holds_a_page(&self) -> u64 {
        2 * self.longest_page
    }

    pub(crate) fn has_page_ending_at(&self, end: u64) -> bool {
        self.pages.range(..end).next_back().is_some_and(|(_, page)| page.range.end == end)
    }

    pub(crate) fn reserved_for(&self, class: Class) -> u64 {
        self.bytes_by_class[class]
    }

    /// What growth is a multiple of.
    pub(crate) fn unit(&self) -> u64 {
        self.granule.unwrap_or(sizing::GRANULE)
    }

    fn usable_within(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = &Page<P>> {
        let (end, pages) = (range.end, self.pages.range(range).map(|(_, page)| page));
        pages.filter(move |it| it.range.end <= end && it.state == PageState::Usable)
    }
}
