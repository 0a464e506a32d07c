//! A pool's memory in address order.

use std::ops::Range;

use crate::{Backing, BackingKind, Block, Free, Pending, Pool};

/// Adjacent pages, or one segment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run<'a> {
    /// Its addresses.
    pub range: Range<u64>,
    /// Its pages or its segment, in order. There is at least one.
    pub backing: Vec<&'a Backing>,
    /// They cover it in order, with no gap.
    pub parts: Vec<Part<'a>>,
}

/// A range with one use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part<'a> {
    /// Its addresses.
    pub range: Range<u64>,
    /// What it belongs to.
    pub state: State<'a>,
}

/// What a range belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State<'a> {
    /// It is one of this block's pieces.
    Live(&'a Block),
    /// It is freed, and held for other streams.
    Pending(&'a Pending),
    /// It is idle.
    Free(&'a Free),
}

/// The addresses of a pool's host pages.
#[derive(Clone, Debug)]
pub struct HostRanges(Vec<Range<u64>>);

impl HostRanges {
    /// How many bytes of `range` lie in them.
    pub fn bytes_in(&self, range: &Range<u64>) -> u64 {
        let from = &self.0[self.0.partition_point(|page| page.end <= range.start)..];
        let pages = from.iter().take_while(|page| page.start < range.end);
        pages.map(|page| page.end.min(range.end) - page.start.max(range.start)).sum()
    }
}

impl Part<'_> {
    /// The stream that holds it, if any.
    pub fn stream(&self) -> Option<usize> {
        match self.state {
            State::Live(block) => Some(block.stream),
            State::Pending(pending) => Some(pending.stream),
            State::Free(free) => free.stream,
        }
    }
}

impl Pool {
    /// Its stretches of contiguous memory, in address order.
    pub fn runs(&self) -> Vec<Run<'_>> {
        let mut backing: Vec<_> = self.backing.iter().collect();
        backing.sort_by_key(|it| it.range.start);
        let are_joined = |low: &&Backing, high: &&Backing| {
            low.range.end == high.range.start && [low.kind, high.kind] == [BackingKind::Page; 2]
        };
        let mut parts = self.parts().into_iter().peekable();
        (backing.chunk_by(are_joined))
            .map(|backing| {
                let range = backing[0].range.start..backing[backing.len() - 1].range.end;
                let next_inside = || parts.next_if(|part| part.range.start < range.end);
                let parts = std::iter::from_fn(next_inside).collect();
                Run { range, backing: backing.to_vec(), parts }
            })
            .collect()
    }

    /// Where its spilled memory is.
    pub fn host_ranges(&self) -> HostRanges {
        let on_host = self.backing.iter().filter(|it| it.is_on_host);
        let mut ranges = Vec::from_iter(on_host.map(|it| it.range.clone()));
        ranges.sort_by_key(|range| range.start);
        HostRanges(ranges)
    }

    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        let live = self.blocks.iter().map(|it| (&it.pieces[..], State::Live(it)));
        let pending = self.pending.iter().map(|it| (&it.pieces[..], State::Pending(it)));
        let free = self.free.iter().map(|it| (std::slice::from_ref(&it.range), State::Free(it)));
        let mut parts = Vec::new();
        for (ranges, state) in live.chain(pending).chain(free) {
            parts.extend(ranges.iter().map(|range| Part { range: range.clone(), state }));
        }
        parts.sort_by_key(|part| part.range.start);
        parts
    }
}
