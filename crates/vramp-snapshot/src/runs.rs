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
