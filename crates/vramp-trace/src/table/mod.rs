//! Traces and RMM logs, which are both tables of text.

mod fields;
mod lines;
mod rmm;
mod row;
mod trace;

use std::io::Read;

use crate::limits::{LAST_HEADER_LINE, MAX_BLANK_RUN, MAX_ROW_LINES};
use crate::live::Live;
use crate::{Cause, Error, Format, Limit, Op, Place, Site};
use lines::Lines;
use row::{Column, Row};
use trace::Recording;

pub(crate) struct Table<'a> {
    lines: Lines<'a>,
    row: Row,
    /// The line on which the row begins.
    line: u64,
    /// Whether the row was loaded while looking for more of the preamble, and is still to be read.
    is_pending: bool,
    /// What a trace of version 2 has said of itself.
    recording: Option<Recording>,
}

impl<'a> Table<'a> {
    /// Reads up to the first operation.
    pub fn new(text: Box<dyn Read + 'a>) -> Result<Self, Error> {
        let mut lines = Lines::new(text);
        let row = find_header(&mut lines)?;
        let mut table = Self { line: lines.number, lines, row, is_pending: false, recording: None };
        table.finish_header().map_err(|cause| table.explain(cause).at(table.place()))?;
        Ok(table)
    }

    fn finish_header(&mut self) -> Result<(), Cause> {
        // The name of a further column may be wrapped over lines.
        if !self.split()? {
            return Err(Cause::OpenQuote);
        }
        self.row.width = self.row.fields.len();
        if self.format() == Format::Trace { self.read_preamble() } else { Ok(()) }
    }

    pub fn format(&self) -> Format {
        self.row.format
    }

    pub fn place(&self) -> Place {
        Place::Line(self.line)
    }

    /// Version 1 leaves the names of further columns to their owner.
    pub fn site(&self) -> Option<Site> {
        self.recording.as_ref()?;
        Site::from_location(self.row.text(Column::Tag), self.row.text(Column::Site))
    }

    pub fn next(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        self.read_op(live).map_err(|cause| self.explain(cause))
    }

    fn read_op(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        while std::mem::take(&mut self.is_pending) || self.load()? {
            if !self.lines.is_ended {
                self.check_last_field(live)?;
            }
            let op = match self.format() {
                Format::Rmm => rmm::read(&self.row, live, self.place())?,
                _ => self.read_trace_row(live)?,
            };
            if op.is_some() {
                return Ok(op);
            }
        }
        self.note_missing_end(live);
        Ok(None)
    }

    /// Loads the next row that has anything in it, and says whether there was one.
    fn load(&mut self) -> Result<bool, Cause> {
        for _ in 0..=MAX_BLANK_RUN {
            self.line = self.lines.number + 1;
            if !self.lines.advance()? {
                return Ok(false);
            }
            let is_closed = self.split()?;
            if !self.lines.is_ended && self.is_torn() {
                return Ok(false);
            }
            match (self.row.fields.filled(), self.row.width) {
                _ if !is_closed => return Err(Cause::OpenQuote),
                (0, _) => {}
                (found, expected) if found > expected => {
                    return Err(Cause::TooManyFields { found, expected });
                }
                _ if self.row.has_cut_size() => return Err(Cause::CutSize),
                _ => return Ok(true),
            }
        }
        Err(Limit::BlankRows.into())
    }

    /// Adds lines to the row until its quotes are closed, and says whether they ever were.
    fn split(&mut self) -> Result<bool, Cause> {
        for _ in 0..MAX_ROW_LINES {
            if self.row.fields.split(&self.lines.text) {
                return Ok(true);
            }
            let start = self.lines.text.len() + 1;
            // A stray quote must not swallow rows.
            if !self.lines.join_next()? || self.row.would_be_a_call(&self.lines.text[start..]) {
                break;
            }
        }
        Ok(false)
    }

    /// Editors drop the last line end, so its lack proves nothing. But a number that was cut short
    /// is still a number, and must not pass where nothing else would show it.
    fn check_last_field(&self, live: &mut Live) -> Result<(), Cause> {
        let row = &self.row;
        if self.lines.text.last().is_none_or(|last| !last.is_ascii_alphanumeric()) {
            return Ok(());
        }
        let is_last = |column| row.position(column) == Some(row.fields.len() - 1);
        let is_free = row.op_is("free");
        if is_last(Column::Bytes) && !is_free {
            return Err(Cause::CutOff(
                "its last line ends in a size, with no line end; add one if it is complete",
            ));
        }
        if is_last(Column::Stream) && !(is_free && row.format == Format::Trace) {
            let text = row.field(Column::Stream).to_ascii_lowercase();
            let begins =
                |full: String| full.len() > text.len() && full.as_bytes().starts_with(&text);
            let is_hex = text.starts_with(b"0x");
            let spelt = |id: &u64| if is_hex { format!("{id:#x}") } else { id.to_string() };
            if live.stream_ids().iter().map(spelt).any(begins) {
                return Err(Cause::CutOff(
                    "its last line ends in the start of another stream's number, with no line \
                     end; add one if it is complete",
                ));
            }
        }
        Ok(())
    }

    /// A faulty last row with no line end was most likely cut.
    fn explain(&self, cause: Cause) -> Cause {
        match cause {
            Cause::MissingField(_) | Cause::OpenQuote | Cause::UnknownOp { .. }
                if !self.lines.is_ended && self.row.fields.filled() < self.row.width =>
            {
                Cause::CutOff("its last row is incomplete")
            }
            cause => cause,
        }
    }
}

fn find_header(lines: &mut Lines<'_>) -> Result<Row, Error> {
    // A title may happen to name some columns, so a faulty header counts only if no good one follows.
    let (mut fault, mut title) = (None, Vec::<Vec<u8>>::new());
    while lines.number < LAST_HEADER_LINE {
        match lines.advance() {
            Ok(true) => {}
            Ok(false) | Err(Cause::Beyond(Limit::RowLength)) => break,
            Err(cause) => return Err(cause.into()),
        }
        match Row::from_header(&lines.text) {
            Some(Ok(row)) => {
                let stray = (1..).zip(&title).find(|(_, line)| row.would_be_a_call(line));
                let cause = Cause::OutOfOrder("a row stands above the header");
                return stray.map_or(Ok(row), |(line, _)| Err(cause.at(Place::Line(line))));
            }
            Some(Err(cause)) => fault = Some(cause.at(Place::Line(lines.number))),
            None => {}
        }
        title.push(lines.text.clone());
    }
    Err(fault.unwrap_or(Cause::NoHeader.into()))
}
