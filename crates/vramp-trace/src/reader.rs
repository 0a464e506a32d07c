//! The operations of a file, one at a time.

use std::sync::Arc;

use vramp_snapshot::shortage::Shortage;

use crate::live::Live;
use crate::table::Table;
use crate::torch::{self, Cursor};
use crate::{Error, Format, Note, Op, Original, Place, Region, Site};

/// The operations of a trace, a log or a snapshot's history, in order. It ends after the first error.
pub struct Reader<'a>(Box<Inner<'a>>);

struct Inner<'a> {
    source: Source<'a>,
    live: Live,
    ended: bool,
}

enum Source<'a> {
    Table(Box<Table<'a>>),
    History(Box<Cursor>),
}

impl Reader<'static> {
    pub(crate) fn from_history(cursor: Box<Cursor>) -> Self {
        Self::from_source(Source::History(cursor))
    }
}

impl<'a> Reader<'a> {
    pub(crate) fn from_table(table: Table<'a>) -> Self {
        Self::from_source(Source::Table(Box::new(table)))
    }

    fn from_source(source: Source<'a>) -> Self {
        Self(Box::new(Inner { source, live: Live::default(), ended: false }))
    }

    fn table(&self) -> Option<&Table<'a>> {
        if let Source::Table(table) = &self.0.source { Some(table) } else { None }
    }

    fn cursor(&self) -> Option<&Cursor> {
        if let Source::History(cursor) = &self.0.source { Some(cursor) } else { None }
    }

    /// The kind of file.
    pub fn format(&self) -> Format {
        self.table().map_or(Format::Torch, Table::format)
    }

    /// The memory of the device that the file was recorded on, if it says so.
    pub fn device_memory(&self) -> Option<u64> {
        self.table()?.device_memory()
    }

    /// Where the operation last returned stands in the file.
    pub fn place(&self) -> Place {
        match &self.0.source {
            Source::Table(table) => table.place(),
            Source::History(cursor) => cursor.place(),
        }
    }

    /// The call site of the allocation or refusal last returned.
    pub fn site(&self) -> Option<Site> {
        self.table().map_or_else(|| self.cursor()?.site(), Table::site)
    }

    /// Where vramp's memory was at the refusal last returned, if a recorded trace says so.
    #[doc(hidden)]
    pub fn shortage(&self) -> Option<Shortage> {
        self.table()?.shortage()
    }

    /// The file's own numbers for the streams so far, by index.
    pub fn stream_ids(&self) -> &[u64] {
        self.0.live.stream_ids()
    }

    /// The name of an open pool other than the cache itself.
    pub fn pool_name(&self, pool: usize) -> Option<&str> {
        self.0.live.pools.name(pool)
    }

    /// The bytes of the live blocks that sleep now.
    pub fn sleeping_bytes(&self) -> u64 {
        self.0.live.sleeping_bytes()
    }

    /// The slots of those blocks, in no order.
    pub fn sleeping_slots(&self) -> impl Iterator<Item = usize> {
        self.0.live.sleeping_slots()
    }

    /// The slots of the blocks that the latest [`Op::Sleep`] put to sleep, or that the latest
    /// [`Op::Wake`] woke, whichever came last.
    pub fn switched_slots(&self) -> &[usize] {
        self.0.live.switched_slots()
    }

    /// What PyTorch itself had done by now. Other files do not say, nor does a history that
    /// lacks entries for segments.
    pub fn original(&self) -> Option<Original> {
        self.cursor()?.original()
    }

    /// PyTorch's private pool for the allocation or refusal last returned. Before 2.12, a refusal
    /// names none.
    pub fn original_pool(&self) -> Option<&str> {
        self.cursor()?.pool()
    }

    /// Where PyTorch itself had the blocks that are live now.
    pub fn original_layout(&self) -> Option<Vec<Region>> {
        self.cursor()?.layout()
    }

    /// What to know about the file. It is complete once the operations have ended.
    pub fn notes(&self) -> &[Note] {
        &self.0.live.notes
    }

    /// For a snapshot, how many steps of its history are done, and how many there are.
    pub fn progress(&self) -> Option<(usize, usize)> {
        self.cursor().map(Cursor::progress)
    }

    /// For a snapshot, what is needed to read it again. A trace or log is not kept, and must be opened again.
    pub fn history(&self) -> Option<History> {
        self.cursor().map(|cursor| History(cursor.history()))
    }
}

/// A snapshot's parsed history, which any number of threads can read.
#[derive(Clone)]
pub struct History(Arc<torch::History>);

impl History {
    /// A reader at its start.
    pub fn reader(&self) -> Reader<'static> {
        Reader::from_history(Box::new(Cursor::new(self.0.clone())))
    }
}

impl std::fmt::Debug for History {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("History").finish_non_exhaustive()
    }
}

impl Iterator for Reader<'_> {
    type Item = Result<Op, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let Inner { source, live, ended } = &mut *self.0;
        let op = match source {
            _ if *ended => return None,
            Source::Table(table) => table.next(live),
            Source::History(cursor) => cursor.next(live),
        };
        *ended = !matches!(op, Ok(Some(_)));
        op.map_err(|cause| cause.at(self.place())).transpose()
    }
}

impl std::fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reader({}, at {})", self.format(), self.place())
    }
}
