//! Second mappings that show scattered pages side by side.
//!
//! A view stays mapped after its buffer is freed. Any later request whose bytes are free under it
//! uses it again, so a layout that recurs costs no driver call.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_sys::{Device, DevicePtr, Mapping, Result};

use super::addresses::AddressSpace;
use super::store::{Purpose, Store};
use super::{Gap, free_within};
use crate::Config;
use crate::lock::lock;
use crate::timeline::Moment;

/// Each mapping costs the driver about 4 KiB of host memory, and a little in page tables.
const MAX_MAPPINGS: usize = 8192;
/// The bound where a graph may have recorded any view, so that none is evicted to make another.
const MAX_KEPT_MAPPINGS: usize = 4 * MAX_MAPPINGS;

/// The latest work of each stream that used a view. Every buffer in the view holds a count of it.
#[derive(Default)]
pub(crate) struct ViewUses(Mutex<Vec<Moment>>);

impl ViewUses {
    pub fn record(&self, moments: impl Iterator<Item = Moment>) {
        let mut uses = lock(&self.0);
        for moment in moments {
            uses.retain(|old| old.timeline.finished() < old.stamp);
            moment.merge_into(&mut uses);
        }
    }
}

/// Free bytes that are contiguous in a view.
pub(crate) struct Run {
    pub ptr: DevicePtr,
    /// Their home addresses, in the view's order.
    pub pieces: Vec<Range<DevicePtr>>,
    pub view: Arc<ViewUses>,
}

impl Run {
    /// Keeps only `len` bytes from `ptr` on.
    pub fn narrow(&mut self, ptr: DevicePtr, len: u64) {
        let (mut skip, mut left) = (ptr - self.ptr, len);
        self.pieces.retain_mut(|piece| {
            let skipped = skip.min(piece.end - piece.start);
            piece.start += skipped;
            piece.end = piece.end.min(piece.start + left);
            skip -= skipped;
            left -= piece.end - piece.start;
            !piece.is_empty()
        });
        self.ptr = ptr;
    }
}

struct View {
    addresses: Range<DevicePtr>,
    /// Where the first of `shown` appears.
    ptr: DevicePtr,
    /// The home ranges that it shows, in order and without overlap. None once a page is missing.
    shown: Vec<Range<DevicePtr>>,
    /// Each with the home address of its page.
    mappings: Vec<(DevicePtr, Mapping)>,
    uses: Arc<ViewUses>,
    last_chosen: u64,
}

impl View {
    fn find(&self, holes: &[impl Gap], len: u64) -> Option<Run> {
        if self.addresses.end - self.ptr < len {
            return None;
        }
        let (mut pieces, mut run, mut at) = (Vec::new(), 0..0, self.ptr);
        for shown in &self.shown {
            for free in free_within(holes, shown.clone()) {
                let start = at + (free.start - shown.start);
                if start != run.end {
                    pieces.clear();
                    run.start = start;
                }
                run.end = start + (free.end - free.start);
                pieces.push(free);
                if run.end - run.start >= len {
                    return Some(Run { ptr: run.start, pieces, view: self.uses.clone() });
                }
            }
            at += shown.end - shown.start;
        }
        None
    }

    /// Whether it has no buffer, and the work of its past buffers has finished.
    fn is_quiet(&mut self) -> Result<bool> {
        let Some(uses) = Arc::get_mut(&mut self.uses) else { return Ok(false) };
        let finished = |all, moment: &Moment| Ok(all && moment.timeline.poll(moment.stamp)?);
        lock(&uses.0).iter().try_fold(true, finished)
    }

    /// Unmaps the pages that `chosen` picks by their home address.
    fn unmap(
        &mut self,
        space: &mut AddressSpace,
        chosen: impl Fn(DevicePtr) -> bool,
    ) -> Result<()> {
        for index in (0..self.mappings.len()).rev() {
            if chosen(self.mappings[index].0) {
                self.shown.clear();
                space.unmap(&mut self.mappings[index].1)?;
                self.mappings.swap_remove(index);
            }
        }
        Ok(())
    }
}

pub(crate) struct Views {
    space: AddressSpace,
    /// Oldest first. Searching in this order repeats earlier choices, so loops settle.
    views: Vec<View>,
    choices: u64,
    keeps_addresses: bool,
    pub pages_moved: u64,
}

impl Views {
    pub fn new(device: &Device, config: &Config, purpose: Purpose) -> Self {
        let space = AddressSpace::new(device, 4 * purpose.address_step(device));
        // A framework's private pool claims all its views, whatever the settings for reuse.
        let keeps_addresses =
            config.keeps_addresses() || config.hidden_captures && purpose != Purpose::General;
        Self { space, views: Vec::new(), choices: 0, keeps_addresses, pages_moved: 0 }
    }

    /// Whether no view can be made before a trim or a shortage has unmapped some.
    pub fn are_full(&self) -> bool {
        self.keeps_addresses && self.mapping_count() > MAX_KEPT_MAPPINGS
    }

    pub fn driver_calls(&self) -> u64 {
        self.space.driver_calls
    }

    /// The home address of the page behind each mapping.
    pub fn mapped_homes(&self) -> impl Iterator<Item = DevicePtr> {
        self.views.iter().flat_map(|view| view.mappings.iter().map(|&(home, _)| home))
    }

    /// At least `len` bytes of `holes` that an existing view already joins.
    pub fn find(&mut self, holes: &[impl Gap], len: u64) -> Option<Run> {
        self.choices += 1;
        self.views
            .iter_mut()
            .find_map(|view| view.find(holes, len).inspect(|_| view.last_chosen = self.choices))
    }

    /// Maps a new view that joins `pieces`. They meet at page boundaries.
    pub fn create(&mut self, store: &Store, pieces: Vec<Range<DevicePtr>>) -> Result<Run> {
        if !self.keeps_addresses && self.mapping_count() > MAX_MAPPINGS {
            self.evict_down_to(MAX_MAPPINGS * 7 / 8)?;
        }
        let whole_pages = |piece: &Range<DevicePtr>| {
            store.home_around(piece.start).start..store.home_around(piece.end - 1).end
        };
        let pages: Vec<_> = pieces.iter().map(whole_pages).collect();
        let len: u64 = pages.iter().map(|range| range.end - range.start).sum();
        let start = self.space.find(len)?;
        self.space.occupy(start..start + len);

        let ptr = start + (pieces[0].start - pages[0].start);
        // One page can give its end to the first piece and its start to the last. Shown whole in
        // both places, its bytes could later be handed out twice.
        let repeats = pages.len() > 1 && pages[pages.len() - 1].contains(&pages[0].start);
        let mut view = View {
            addresses: start..start + len,
            ptr: if repeats { ptr } else { start },
            shown: if repeats { pieces.clone() } else { pages.clone() },
            mappings: Vec::new(),
            uses: Arc::default(),
            last_chosen: self.choices,
        };
        let mut at = start;
        let mapped = pages.into_iter().flat_map(|range| store.pages_in(range)).try_for_each(
            |(home, page)| {
                view.mappings.push((home, self.space.map(at, page)?));
                at += page.size() as u64;
                Ok(())
            },
        );
        let run = Run { ptr, pieces, view: view.uses.clone() };
        let moved = view.mappings.len() as u64;
        self.views.push(view);
        if let Err(error) = mapped {
            // If this fails too the view stays, unusable, for a later eviction.
            let _ = self.remove(self.views.len() - 1);
            return Err(error);
        }
        self.pages_moved += moved;
        tracing::debug!(pages = moved, pieces = run.pieces.len(), "stitched holes");
        Ok(run)
    }

    /// Unmaps quiet views, the longest unused first, until at most `mappings` are left.
    pub fn evict_down_to(&mut self, mappings: usize) -> Result<()> {
        let mut order: Vec<_> = (self.views.iter())
            .map(|view| (!view.shown.is_empty(), view.last_chosen, view.addresses.start))
            .collect();
        order.sort_unstable();
        let mut count = self.mapping_count();
        for (_, _, start) in order {
            if mappings > 0 && count <= mappings {
                break;
            }
            if let Some(index) = self.views.iter().position(|view| view.addresses.start == start)
                && self.views[index].is_quiet()?
            {
                count -= self.views[index].mappings.len();
                self.remove(index)?;
            }
        }
        Ok(())
    }

    /// Unmaps the pages in `homes` from every view. No work may use those pages.
    pub fn unmap_pages(&mut self, homes: &Range<DevicePtr>) -> Result<()> {
        let chosen = |home| homes.contains(&home);
        self.views.iter_mut().try_for_each(|view| view.unmap(&mut self.space, chosen))
    }

    /// Unmaps everything. No work may use any of it.
    pub fn remove_all(&mut self) -> Result<()> {
        (0..self.views.len()).rev().try_for_each(|index| self.remove(index))
    }

    fn remove(&mut self, index: usize) -> Result<()> {
        self.views[index].shown.clear();
        self.views[index].unmap(&mut self.space, |_| true)?;
        self.space.vacate(self.views.remove(index).addresses);
        Ok(())
    }

    fn mapping_count(&self) -> usize {
        self.views.iter().map(|view| view.mappings.len()).sum()
    }
}
