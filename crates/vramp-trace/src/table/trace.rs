//! The rows of our own traces. `docs/trace-format.md` gives the two versions.

use super::Table;
use super::row::Column;
use crate::live::Live;
use crate::{Cause, Note, Op};

#[derive(Default)]
pub(super) struct Recording {
    device_memory: Option<u64>,
    is_complete: bool,
}

impl Table<'_> {
    pub(super) fn read_preamble(&mut self) -> Result<(), Cause> {
        self.is_pending = self.load()?;
        if !(self.is_pending && self.row.op_is("version")) {
            return Ok(());
        }
        self.recording = match self.row.number(Column::Id)? {
            1 => None,
            2 => Some(Recording::default()),
            version => return Err(Cause::UnknownVersion(version)),
        };
        self.is_pending = self.load()?;
        if let Some(recording) = &mut self.recording
            && self.is_pending
            && self.row.op_is("device")
        {
            recording.device_memory = Some(self.row.number(Column::Bytes)?);
            self.is_pending = false;
        }
        Ok(())
    }

    pub fn device_memory(&self) -> Option<u64> {
        self.recording.as_ref()?.device_memory
    }

    /// Whether a row with no line end is what a killed recorder left. An editor may have dropped
    /// the line end of `end`.
    pub(super) fn is_torn(&self) -> bool {
        let is_whole_end = self.row.op_is("end") && self.row.fields.len() == self.row.width;
        self.recording.is_some() && !is_whole_end
    }

    pub(super) fn note_missing_end(&self, live: &mut Live) {
        if self.recording.as_ref().is_some_and(|recording| !recording.is_complete) {
            live.notes.push(Note::Unfinished);
        }
    }

    pub(super) fn read_trace_row(&mut self, live: &mut Live) -> Result<Option<Op>, Cause> {
        let (row, place) = (&self.row, self.place());
        let [id, bytes, stream] =
            [Column::Id, Column::Bytes, Column::Stream].map(|column| move || row.number(column));
        let is_recorded = self.recording.is_some();
        let pool = || match row.field(Column::Pool).len() {
            1.. if is_recorded => row.number(Column::Pool),
            _ => Ok(0),
        };
        let mut letters = [0; 8];
        let op = letters.get_mut(..row.field(Column::Op).len()).map_or(&[][..], |letters| {
            letters.copy_from_slice(row.field(Column::Op).as_bytes());
            letters.make_ascii_lowercase();
            letters
        });
        let op = match (op, &mut self.recording) {
            (_, Some(Recording { is_complete: true, .. })) => {
                return Err(Cause::OutOfOrder("a row follows `end`"));
            }
            (b"alloc", _) => live.alloc(id()?, bytes()?, stream()?, pool()?, place)?,
            (b"free", _) => live.free(id()?, bytes()?, stream()?)?,
            (b"use", _) | (b"share", Some(_)) => {
                row.expect_empty(Column::Bytes)?;
                live.use_on(id()?, stream()?, op == b"use")?
            }
            (b"sync", _) => {
                row.expect_empty(Column::Id).and(row.expect_empty(Column::Bytes))?;
                Op::Sync { stream: live.stream(stream()?)? }
            }
            (_, None) => return Err(row.unknown_op("alloc, free, use or sync")),
            (b"wait", _) => Op::Wait { stream: live.stream(stream()?)?, on: live.stream(id()?)? },
            (b"refuse", _) => live.refuse(bytes()?, stream()?)?,
            (b"trim", _) => Op::Trim { pool: live.pools.index(pool()?)? },
            (b"sleep", _) => Op::Sleep { pool: live.set_asleep(pool()?, true)? },
            (b"wake", _) => Op::Wake { pool: live.set_asleep(pool()?, false)? },
            (b"pool" | b"region", _) => {
                live.pools.open_named(id()?, row.text(Column::Name), op == b"region")?
            }
            (b"private", _) => live.pools.open_private(id()?, pool()?)?,
            (b"begin", _) => live.stream(stream()?).and_then(|on| live.pools.begin(pool()?, on))?,
            (b"finish", _) => live.pools.finish(pool()?)?,
            (b"close", _) => live.pools.close(pool()?)?,
            (b"end", Some(recording)) => {
                recording.is_complete = true;
                let (recorded, found) = (bytes()?, live.peak_bytes());
                live.notes.extend((recorded != found).then_some(Note::OtherPeak { recorded }));
                return Ok(None);
            }
            _ => return Err(row.unknown_op("a row of version 2, such as alloc or free")),
        };
        Ok(Some(op))
    }
}
