//! Turning rows into operations.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::lines::Lines;
use crate::live::Live;
use crate::table::{Column, Table};
use crate::{Cause, Error, Op};

/// Titles and blank lines may stand above the header, up to this line.
const LAST_HEADER_LINE: u64 = 100;

/// The operations of a trace, in order. It ends after the first error.
pub struct Reader<'a> {
    lines: Lines<'a>,
    table: Table,
    live: Live,
    ended: bool,
}

impl Reader<'static> {
    /// Opens a file, and reads up to its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(File::open(path).map_err(Cause::Io)?)
    }
}

impl<'a> Reader<'a> {
    /// Reads up to the header. Compression and encoding are told from the content.
    pub fn new(input: impl Read + 'a) -> Result<Self, Error> {
        let mut lines = Lines::new(input)?;
        match find_header(&mut lines) {
            Ok(table) => Ok(Self { lines, table, live: Live::default(), ended: false }),
            Err(cause @ Cause::RepeatedColumn(_)) => Err(Error { line: Some(lines.number), cause }),
            Err(Cause::LineTooLong) => Err(Cause::NoHeader.into()),
            Err(cause) => Err(cause.into()),
        }
    }

    /// The line of the operation last returned, counted from one.
    pub fn line(&self) -> u64 {
        self.lines.number
    }

    fn read_op(&mut self) -> Result<Option<Op>, Cause> {
        while let Some(line) = self.lines.next()? {
            if self.table.load(line)? {
                return self.parse_row().map(Some);
            }
        }
        Ok(None)
    }

    fn parse_row(&mut self) -> Result<Op, Cause> {
        let (row, live) = (&self.table, &mut self.live);
        let is = |op: &str| row.field(Column::Op).eq_ignore_ascii_case(op.as_bytes());
        let [id, bytes, stream] =
            [Column::Id, Column::Bytes, Column::Stream].map(|column| move || row.number(column));
        if is("alloc") {
            live.alloc(id()?, bytes()?, stream()?, self.lines.number)
        } else if is("free") {
            live.free(id()?, bytes()?, stream()?)
        } else if is("use") {
            row.expect_empty(Column::Bytes)?;
            live.use_on(id()?, stream()?)
        } else if is("sync") {
            row.expect_empty(Column::Id).and(row.expect_empty(Column::Bytes))?;
            Ok(Op::Sync { stream: live.stream_index(stream()?)? })
        } else {
            Err(Cause::UnknownOp(row.quote(Column::Op)))
        }
    }
}

fn find_header(lines: &mut Lines<'_>) -> Result<Table, Cause> {
    while lines.number < LAST_HEADER_LINE
        && let Some(line) = lines.next()?
    {
        if let Some(table) = Table::from_header(line)? {
            return Ok(table);
        }
    }
    Err(Cause::NoHeader)
}

impl Iterator for Reader<'_> {
    type Item = Result<Op, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let op = self.read_op().map_err(|cause| Error { line: Some(self.line()), cause });
        self.ended = !matches!(op, Ok(Some(_)));
        op.transpose()
    }
}

impl std::fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reader(at line {})", self.line())
    }
}
