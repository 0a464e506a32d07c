//! Traces and RMM logs, which are both tables of text.

mod census;
mod fields;
mod rmm;
mod row;
mod text;
mod trace;

use std::io::{BufRead, Read, Take};

use vramp_snapshot::shortage::Shortage;

use crate::limits::{LAST_HEADER_LINE, MAX_BLANK_RUN, MAX_ROW_BYTES, MAX_ROW_LINES};
use crate::live::Live;
use crate::{Cause, Error, Format, Limit, Op, Place, Site};
pub(crate) use census::Census;
use row::{Column, Row};
use text::Text;
use trace::Recording;

pub(crate) struct Table<'a> {
    csv: csv::Reader<Take<Text<'a>>>,
    /// The lines above the header, which `csv` has not seen.
    title_lines: u64,
    row: Row,
    /// The line on which the row begins.
    line: u64,
    /// The row's last byte, if the file ends there with no line end.
    unended: Option<u8>,
    /// Whether the row was loaded while looking for more of the preamble, and is still to be read.
    is_pending: bool,
    /// What a trace of version 2 has said of itself.
    recording: Option<Recording>,
}

impl<'a> Table<'a> {
    /// Reads up to the first operation.
    pub fn new(text: Box<dyn Read + 'a>) -> Result<Self, Error> {
        let mut text = Text::new(text);
        let (row, line) = find_header(&mut text)?;
        let (csv, title_lines) = (fields::reader(text.take(0), row.delimiter), line - 1);
        let mut table =
            Self { csv, title_lines, row, line, unended: None, is_pending: false, recording: None };
        table.finish_header().map_err(|cause| table.explain(cause).at(table.place()))?;
        Ok(table)
    }

    fn finish_header(&mut self) -> Result<(), Cause> {
        // The name of a further column may be wrapped over lines.
        self.read_row()?;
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

    /// The figures are only an aid, so a field that does not hold them is no fault.
    pub fn shortage(&self) -> Option<Shortage> {
        self.recording.as_ref()?;
        serde_json::from_str(&self.row.field(Column::Name).to_ascii_lowercase()).ok()
    }

    pub fn next(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        self.read_op(live).map_err(|cause| self.explain(cause))
    }

    fn read_op(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        while std::mem::take(&mut self.is_pending) || self.load()? {
            if self.unended.is_some_and(|last| last.is_ascii_alphanumeric()) {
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
            match self.read_row() {
                Ok(true) | Err(Cause::OpenQuote) if self.unended.is_some() && self.is_torn() => {
                    return Ok(false);
                }
                Ok(true) => {}
                end_or_error => return end_or_error,
            }
            match (self.row.fields.filled(), self.row.width) {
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

    /// Reads the next row, blank or not, and says whether there was one.
    fn read_row(&mut self) -> Result<bool, Cause> {
        let start = self.csv.position().clone();
        self.line = self.title_lines + start.line();
        // `csv` would gather an endless row, so its input ends just beyond the limit.
        self.csv.get_mut().set_limit(MAX_ROW_BYTES + 2);
        if !self.row.fields.read(&mut self.csv)? {
            return Ok(false);
        }
        let end = self.csv.position();
        let quoted_line_ends = self.row.unwrap_lines()?;
        // Every line has an end. If all of the row's are in quotes, the input ended inside them.
        let is_open = end.line() - start.line() == quoted_line_ends;
        if quoted_line_ends >= MAX_ROW_LINES as u64 {
            return Err(if is_open { Cause::OpenQuote } else { Cause::TooManyLines });
        }
        if end.byte() - start.byte() > MAX_ROW_BYTES + 1 {
            return Err(Limit::RowLength.into());
        }
        self.unended = self.csv.get_ref().get_ref().unended;
        if is_open { Err(Cause::OpenQuote) } else { Ok(true) }
    }

    /// Editors drop the last line end, so its lack proves nothing. But a number that was cut short
    /// is still a number, and must not pass where nothing else would show it.
    fn check_last_field(&self, live: &mut Live) -> Result<(), Cause> {
        let row = &self.row;
        let is_last = |column| row.position(column) == Some(row.fields.len() - 1);
        let is_free = row.op_is("free");
        if is_last(Column::Bytes) && !is_free {
            return Err(Cause::CutOff(
                "its last line ends in a size, with no line end; add one if it is complete",
            ));
        }
        if is_last(Column::Stream) && !(is_free && row.format == Format::Trace) {
            let text = row.field(Column::Stream).to_ascii_lowercase();
            let begins = |full: String| full.len() > text.len() && full.starts_with(&text);
            let is_hex = text.starts_with("0x");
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
        let is_incomplete = match cause {
            Cause::OpenQuote => true,
            Cause::MissingField(_) | Cause::UnknownOp { .. } => {
                self.row.fields.filled() < self.row.width
            }
            _ => false,
        };
        match self.unended {
            Some(_) if is_incomplete => Cause::CutOff("its last row is incomplete"),
            _ => cause,
        }
    }
}

/// Leaves `text` at the start of the header, and gives its layout and its line.
///
/// Each line is looked at alone, since the separator is unknown and a title may have a lone quote.
fn find_header(text: &mut Text<'_>) -> Result<(Row, u64), Error> {
    // A title may happen to name some columns, so a faulty header counts only if no good one follows.
    let (mut fault, mut title) = (None, Vec::new());
    for number in 1..=LAST_HEADER_LINE {
        let mut line = Vec::new();
        text.take(MAX_ROW_BYTES + 1).read_until(b'\n', &mut line).map_err(Cause::from)?;
        let Some(content) = line.strip_suffix(b"\n") else { break };
        match Row::from_header(content) {
            Some(Ok(row)) => {
                text.unread(&line);
                let stray = (1..).zip(title).find(|(_, it): &(_, String)| row.would_be_a_call(it));
                let cause = Cause::OutOfOrder("a row stands above the header");
                return stray.map_or(Ok((row, number)), |(at, _)| Err(cause.at(Place::Line(at))));
            }
            Some(Err(cause)) => fault = Some(cause.at(Place::Line(number))),
            None => {}
        }
        title.push(String::from_utf8_lossy(content).into_owned());
    }
    Err(fault.unwrap_or(Cause::NoHeader.into()))
}
