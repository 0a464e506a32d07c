//! How much to grow, in which pages, and how many aliases to keep.

use std::ops::Range;

use crate::aliases::Run;
use crate::heap::Extent;
use crate::page_map::{PageMap, Purpose};
use crate::request::Class;
use crate::sizing;

/// Each mapping costs the driver about 4 KiB of host memory, and a little in page tables.
const MAX_MAPPINGS: usize = 8192;
/// The bound where a graph may have recorded any alias, so that none is evicted to make another.
const MAX_KEPT_MAPPINGS: usize = 4 * MAX_MAPPINGS;

/// `None` means that memory is short, which a higher [`ReclaimLevel`](crate::ReclaimLevel) may mend.
pub type Attempt<T, E> = Result<Option<T>, E>;

/// How likely the layout that a request is part of is to come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrence {
    /// Nothing shows that the program has asked for this size before.
    OddSize,
    /// It has, as a loop does.
    RecurringSize,
    /// It is in a graph, whose layout is made once and replayed.
    Captured,
}

/// A wish for more memory.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// The blocks that it is for.
    pub class: Class,
    /// Where new pages should begin, to lengthen a hole.
    pub at: Option<u64>,
    /// The fewest bytes that help.
    pub least: u64,
    /// The size of the request behind it.
    pub request: u64,
    /// The bytes of the stream that grows, if it does not share the pool's.
    pub own_bytes: Option<u64>,
    /// What is known of that request.
    pub recurrence: Recurrence,
    /// Whether live blocks fill the pool, so that the next ones will use what this one leaves of its pages.
    pub pool_is_full: bool,
    /// The pool must not reserve more than this in all.
    pub limit: u64,
}

impl Growth {
    /// At least `len` bytes, anywhere.
    pub fn of(class: Class, len: u64, limit: u64) -> Self {
        Self {
            class,
            at: None,
            least: len,
            request: len,
            own_bytes: None,
            recurrence: Recurrence::OddSize,
            pool_is_full: false,
            limit,
        }
    }

    /// What the pool has, or the stream if it keeps its memory.
    pub(super) fn usable_bytes(&self, backing: &impl Backing) -> u64 {
        self.own_bytes.unwrap_or(backing.map().reserved())
    }
}

/// What makes a pool's pages and aliases.
pub trait Backing: Sized {
    /// What it keeps for each page.
    type Page;
    /// What it keeps for each alias.
    type Alias: Clone;
    /// A failure other than a lack of memory.
    type Error;

    /// Where its pages are.
    fn map(&self) -> &PageMap<Self::Page, Self::Alias>;

    /// The same.
    fn map_mut(&mut self) -> &mut PageMap<Self::Page, Self::Alias>;

    /// The most that can be reserved.
    fn capacity(&self) -> u64;

    /// How much of that is left, as far as is known without asking the driver.
    fn room_within_limits(&self) -> u64;

    /// How much more can be reserved, for a caller that wants `bytes`. It may be too high.
    fn room_for(&self, bytes: u64) -> Result<u64, Self::Error>;

    /// An estimate of all the room, to steer the policy by. It is fresh if `bytes`, the size of the request, is large.
    fn likely_room(&self, _bytes: u64) -> Result<u64, Self::Error> {
        self.room_for(u64::MAX)
    }

    /// Whether `bytes` more of host pages are allowed. It may be too hopeful.
    fn may_spill(&mut self, _bytes: u64) -> bool {
        false
    }

    /// Adds a range of `len` or more addresses to the vacant ones of `class`, and returns its start.
    /// It is for a pool or a stream that has `held` bytes, and should let that grow for a long time.
    fn reserve_addresses(&mut self, class: Class, len: u64, held: u64)
    -> Attempt<u64, Self::Error>;

    /// Makes all of these pages, which are adjacent and at vacant addresses, or none of them.
    fn add_pages(&mut self, class: Class, pages: &[Range<u64>]) -> Attempt<(), Self::Error>;

    /// Makes a segment, and returns its start.
    fn add_segment(&mut self, class: Class, len: u64) -> Attempt<u64, Self::Error>;

    /// Maps a new alias. The arguments are those of [`Aliases::add`](crate::Aliases::add).
    fn add_alias(
        &mut self,
        pieces: Vec<Range<u64>>,
        whole_pages: Vec<Range<u64>>,
    ) -> Attempt<Run<Self::Alias>, Self::Error>;

    /// Removes the alias with this index, unless a block or queued work uses it. Says whether it did.
    fn remove_alias_if_unused(&mut self, index: usize) -> Result<bool, Self::Error>;

    /// Gets at least `growth.least` bytes, or nothing at all.
    fn grow(&mut self, growth: Growth) -> Attempt<Extent, Self::Error> {
        if growth.class == Class::Large {
            self.map_mut().mixed_sizes.note_growth(growth.request, growth.least);
        }
        let (map, mut page_len) = (self.map(), page_len(self, growth)?);
        let generous = match growth.class {
            Class::Whole | Class::Spilled => growth.least,
            _ if map.purpose == Purpose::Graphs => sizing::graph_step(map.reserved()),
            Class::Small => growth.least,
            Class::Large if !map.has_pages() => {
                sizing::segment_len(growth.least.next_multiple_of(map.unit()))
            }
            Class::Large if map.trim_loop.is_thorough() => growth.least.next_multiple_of(page_len),
            Class::Large if gets_even_pages(self, growth) => {
                page_len = sizing::even_page(page_len, map.unit());
                growth.least.next_multiple_of(page_len)
            }
            Class::Large => sizing::growth_step(
                (growth.usable_bytes(self), map.reserved()),
                page_len,
                growth.request,
            ),
        };
        grow_up_to(self, growth, (generous, page_len))
    }

    /// Removes unused aliases, the longest unused first, until at most `mappings` are left.
    fn evict_aliases(&mut self, mappings: usize) -> Result<(), Self::Error> {
        let mut count = self.map().aliases.mapping_count();
        for start in self.map().aliases.eviction_order() {
            let aliases = &self.map().aliases;
            let Some(index) = aliases.index_of(start).filter(|_| mappings == 0 || count > mappings)
            else {
                break;
            };
            let pages = aliases.list[index].pages.len();
            if self.remove_alias_if_unused(index)? {
                count -= pages;
            }
        }
        Ok(())
    }
}

/// As [`Backing::grow`], and takes `generous` bytes if there is room for them, in pages of up to `page_len`.
pub(super) fn grow_up_to<B: Backing>(
    backing: &mut B,
    growth: Growth,
    (generous, page_len): (u64, u64),
) -> Attempt<Extent, B::Error> {
    let unit = if growth.class == Class::Whole { 1 } else { backing.map().unit() };
    let least = growth.least.next_multiple_of(unit);
    let room = backing.room_for(least)?.min(growth.limit.saturating_sub(backing.map().reserved()));
    let allowed = room / unit * unit;
    if least > allowed {
        return Ok(None);
    }
    let generous = generous.next_multiple_of(unit).clamp(least, allowed);
    match acquire(backing, Growth { least, ..growth }, (generous, page_len))? {
        None if generous > least => acquire(backing, Growth { least, ..growth }, (least, page_len)),
        extent => Ok(extent),
    }
}

/// Whether an alias can be made before a trim or a shortage has unmapped some.
pub fn may_add_alias(backing: &impl Backing) -> bool {
    !backing.map().keeps_aliases || backing.map().aliases.mapping_count() <= MAX_KEPT_MAPPINGS
}

/// Maps a new alias that joins `pieces`, which meet at page boundaries.
pub(super) fn join<B: Backing>(
    backing: &mut B,
    pieces: Vec<Range<u64>>,
) -> Attempt<Run<B::Alias>, B::Error> {
    if !backing.map().keeps_aliases && backing.map().aliases.mapping_count() > MAX_MAPPINGS {
        backing.evict_aliases(MAX_MAPPINGS * 7 / 8)?;
    }
    let around = |ptr| &backing.map().around(ptr).range;
    let whole_pages =
        pieces.iter().map(|it| around(it.start).start..around(it.end - 1).end).collect();
    backing.add_alias(pieces, whole_pages)
}

/// Gets from `growth.least` to `most` bytes in one piece, in pages of up to `longest`.
pub(super) fn acquire<B: Backing>(
    backing: &mut B,
    growth: Growth,
    (most, longest): (u64, u64),
) -> Attempt<Extent, B::Error> {
    let Growth { class, least, .. } = growth;
    let Some(granule) = backing.map().granule else {
        // Each is a region of its own, since a copy cannot span two.
        let extent = |start| Extent { start, len: most, stamp: 0, region: start };
        return Ok(backing.add_segment(class, most)?.map(extent));
    };
    let map = backing.map();
    // An attempt that could not be rolled back may have left pages at `growth.at`.
    let at = growth.at.filter(|&at| map.vacant_from(class, at) >= least);
    let lowest =
        || map.vacant[class].iter().find(|it| it.end - it.start >= least).map(|it| it.start);
    let held = map.reserved();
    let Some(start) = at
        .or_else(lowest)
        .map_or_else(|| backing.reserve_addresses(class, least, held), |it| Ok(Some(it)))?
    else {
        return Ok(None);
    };
    let end = start + most.min(backing.map().vacant_from(class, start));
    let (mut pages, mut at) = (Vec::new(), start);
    while at < end {
        let len = ((end - at) / (end - at).div_ceil(longest)).next_multiple_of(granule);
        pages.push(at..at + len);
        at += len;
    }
    let extent = Extent { start, len: end - start, stamp: 0, region: 0 };
    let Some(()) = backing.add_pages(class, &pages)? else { return Ok(None) };
    let map = backing.map_mut();
    map.alias_budget.note_growth(
        pages.len() as u64,
        map.count() as u64,
        growth.recurrence != Recurrence::OddSize,
    );
    Ok(Some(extent))
}

/// Whether to make pages of one length for a large request, rather than pages that end with it.
fn gets_even_pages(backing: &impl Backing, growth: Growth) -> bool {
    let map = backing.map();
    let has_long_pages =
        map.purpose == Purpose::Region && sizing::region_page(growth.request).is_some();
    let is_odd = growth.recurrence == Recurrence::OddSize
        && sizing::odd_size_gets_even_pages(growth.usable_bytes(backing), growth.request);
    growth.pool_is_full && !has_long_pages && (is_odd || map.mixed_sizes.is_pattern())
}

/// The longest page to make for a request.
fn page_len<B: Backing>(backing: &B, growth: Growth) -> Result<u64, B::Error> {
    let (map, Growth { request, recurrence, .. }) = (backing.map(), growth);
    let len = match map.purpose {
        Purpose::Graphs => {
            sizing::graph_page(map.reserved(), request, recurrence == Recurrence::Captured)
        }
        _ if !map.has_pages() || growth.class != Class::Large => sizing::GRANULE,
        Purpose::Region if let Some(len) = sizing::region_page(request) => len,
        _ if recurrence == Recurrence::RecurringSize => {
            sizing::longest_page(request, backing.capacity())
        }
        _ => {
            // Other processes, libraries and pools may hold part of the capacity.
            let room = backing.likely_room(request)?;
            sizing::page_for_odd_size(request, room, map.reserved() + room)
        }
    };
    Ok((len / map.unit()).max(1) * map.unit())
}
