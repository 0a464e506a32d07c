//! Alias mappings: second addresses for scattered pages, at which they lie side by side.
//!
//! An alias stays mapped after its block is freed. Any later request whose bytes are free under it
//! uses it again, so a layout that recurs costs no driver call.

use std::ops::Range;

use crate::holes::{Hole, free_within};

/// Free bytes that are contiguous in an alias.
#[derive(Debug)]
pub struct Run<A> {
    /// Their first address there.
    pub ptr: u64,
    /// Their primary addresses, in the alias's order.
    pub pieces: Vec<Range<u64>>,
    /// The alias's [data](Alias::data).
    pub alias: A,
}

impl<A> Run<A> {
    /// Keeps only `len` bytes from `ptr` on.
    pub(crate) fn narrow(&mut self, ptr: u64, len: u64) {
        let (mut skip, mut left) = (ptr - self.ptr, len);
        self.pieces.retain_mut(|piece| {
            let skipped = skip.min(piece.size());
            piece.start += skipped;
            piece.end = piece.end.min(piece.start + left);
            skip -= skipped;
            left -= piece.size();
            !piece.is_empty()
        });
        self.ptr = ptr;
    }
}

/// One alias mapping.
#[derive(Debug)]
pub struct Alias<A> {
    /// All its addresses.
    pub addresses: Range<u64>,
    /// The primary address of each page that is mapped in it.
    pub pages: Vec<u64>,
    /// What the owner of the pages keeps for it. Each block in it gets a clone.
    pub data: A,
    /// Where the first of `shown` appears.
    ptr: u64,
    /// The primary ranges that it shows, in order and without overlap. None once it is retired.
    shown: Vec<Range<u64>>,
    last_chosen: u64,
}

impl<A: Clone> Alias<A> {
    /// Keeps it from serving further requests, since one of its pages is about to be unmapped.
    pub fn retire(&mut self) {
        self.shown.clear();
    }

    fn find(&self, holes: &[impl Hole], len: u64) -> Option<Run<A>> {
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
                run.end = start + free.size();
                pieces.push(free);
                if run.size() >= len {
                    return Some(Run { ptr: run.start, pieces, alias: self.data.clone() });
                }
            }
            at += shown.size();
        }
        None
    }
}

/// A pool's aliases.
#[derive(Debug)]
pub struct Aliases<A> {
    /// Oldest first. Searching in this order repeats earlier choices, so loops settle.
    pub list: Vec<Alias<A>>,
    /// How often a page has been mapped in one.
    pub pages_moved: u64,
    searches: u64,
}

impl<A> Default for Aliases<A> {
    fn default() -> Self {
        Self { list: Vec::new(), pages_moved: 0, searches: 0 }
    }
}

impl<A: Clone> Aliases<A> {
    /// Adds, at the end of the list, an alias at `start` that joins `pieces`. `whole_pages` are the
    /// pieces widened to their pages, which the caller then maps and lists in [`Alias::pages`].
    pub fn add(
        &mut self,
        start: u64,
        (pieces, whole_pages): (Vec<Range<u64>>, Vec<Range<u64>>),
        data: A,
    ) -> Run<A> {
        let (first, last) = (&whole_pages[0], &whole_pages[whole_pages.len() - 1]);
        let ptr = start + (pieces[0].start - first.start);
        // One page can give its end to the first piece and its start to the last. Shown whole in
        // both places, its bytes could later be handed out twice.
        let repeats = whole_pages.len() > 1 && last.contains(&first.start);
        self.list.push(Alias {
            addresses: start..start + whole_pages.iter().map(Hole::size).sum::<u64>(),
            pages: Vec::new(),
            data: data.clone(),
            ptr: if repeats { ptr } else { start },
            shown: if repeats { pieces.clone() } else { whole_pages },
            last_chosen: self.searches,
        });
        Run { ptr, pieces, alias: data }
    }

    /// The place in the list of the alias that begins at `start`.
    pub fn index_of(&self, start: u64) -> Option<usize> {
        self.list.iter().rposition(|alias| alias.addresses.start == start)
    }

    /// The bytes at these `addresses` of an alias, free or not, if one shows them all.
    pub(crate) fn run_at(&self, addresses: &Range<u64>) -> Option<Run<A>> {
        let alias = self.list.iter().find(|alias| alias.addresses.contains(&addresses.start))?;
        let end = alias.ptr + alias.shown.iter().map(Hole::size).sum::<u64>();
        (alias.ptr <= addresses.start && addresses.end <= end).then(|| {
            let mut run =
                Run { ptr: alias.ptr, pieces: alias.shown.clone(), alias: alias.data.clone() };
            run.narrow(addresses.start, addresses.size());
            run
        })
    }

    /// At least `len` bytes of `holes` that an alias already joins.
    pub(crate) fn find(&mut self, holes: &[impl Hole], len: u64) -> Option<Run<A>> {
        self.searches += 1;
        let mut all = self.list.iter_mut();
        all.find_map(|alias| alias.find(holes, len).inspect(|_| alias.last_chosen = self.searches))
    }

    pub(crate) fn mapping_count(&self) -> usize {
        self.list.iter().map(|alias| alias.pages.len()).sum()
    }

    /// Where each begins: first the retired ones, and then the longest unused.
    pub(crate) fn eviction_order(&self) -> impl Iterator<Item = u64> + use<A> {
        let key = |it: &Alias<A>| (!it.shown.is_empty(), it.last_chosen, it.addresses.start);
        let mut order: Vec<_> = self.list.iter().map(key).collect();
        order.sort_unstable();
        order.into_iter().map(|(_, _, start)| start)
    }
}
