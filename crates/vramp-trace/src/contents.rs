//! Reading a file of any kind.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use vramp_snapshot::Snapshot;

use crate::document::Document;
use crate::input::{Input, check_snapshot_size, read_whole};
use crate::limits::MAX_LIVE_BLOCKS;
use crate::pipe::CheckedPipe;
use crate::table::{Census, Table};
use crate::torch::{self, Recorded};
use crate::{Cause, Error, Reader, Still};

/// What a file holds.
#[derive(Debug)]
#[non_exhaustive]
pub enum Contents<'a> {
    /// Calls, which can be replayed.
    Calls(Reader<'a>),
    /// A snapshot with no history, which can only be drawn.
    Still(Still),
}

impl<'a> Contents<'a> {
    /// Tells the kind, compression and encoding from the content. A snapshot is read whole, and a
    /// trace or log up to its first row.
    ///
    /// `device` chooses among those of a PyTorch snapshot, and is needed only if it has several.
    pub fn read(input: impl Read + 'a, device: Option<u64>) -> Result<Self, Error> {
        let document = match Input::recognise(input)? {
            Input::Table(text) => return Ok(Self::Calls(Reader::from_table(Table::new(text)?))),
            Input::Pickle(input) => Document::from_pickle(&read_whole(input)?)?,
            Input::Json(input) => {
                let bytes = read_whole(input)?;
                let document = Document::from_json(&bytes)?;
                if is_ours(&document) {
                    drop(document);
                    let snapshot = Snapshot::read(&bytes[..]).map_err(Cause::Snapshot)?;
                    return Ok(Self::Still(Still::from(&snapshot)));
                }
                document
            }
        };
        Ok(match torch::read(&document, device)? {
            Recorded::History(cursor) => Self::Calls(Reader::from_history(cursor)),
            Recorded::Still(still) => Self::Still(still),
        })
    }

    /// As [`read`](Self::read), from the start of a file. A snapshot that is too long is refused
    /// before any of it is held in memory.
    pub fn read_file(mut file: impl Read + Seek + 'a, device: Option<u64>) -> Result<Self, Error> {
        check_snapshot_size(&mut file)?;
        Self::read(file, device)
    }

    /// As [`read`](Self::read), for input that may pass a limit and cannot be read twice. It checks the
    /// limits ahead of the reader, and may keep up to 4 GiB of the input in a temporary file meanwhile.
    pub fn read_pipe(pipe: impl Read + 'a, device: Option<u64>) -> Result<Self, Error> {
        Self::read(CheckedPipe::new(pipe)?, device)
    }

    /// The calls, or an error that says how to get some.
    pub fn into_reader(self) -> Result<Reader<'a>, Error> {
        match self {
            Self::Calls(reader) => Ok(reader),
            Self::Still(still) => Err(still.into()),
        }
    }
}

impl Reader<'static> {
    /// As [`new`](Self::new), for a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = File::open(path).map_err(Cause::Io)?;
        let contents = match file.metadata().map_err(Cause::Io)?.is_file() {
            true => Contents::read_file(file, None),
            false => Contents::read_pipe(file, None),
        };
        contents?.into_reader()
    }
}

impl<'a> Reader<'a> {
    /// Reads as [`Contents::read`] does, and refuses a snapshot with no history.
    pub fn new(input: impl Read + 'a) -> Result<Self, Error> {
        Contents::read(input, None)?.into_reader()
    }
}

/// Refuses a trace or log with too many live blocks, and needs no memory for them. A [`Reader`] refuses
/// it too, but has taken gigabytes by then. Other faults are left for the reader.
pub fn check_live_blocks(input: impl Read) -> Result<(), Error> {
    match Input::recognise(input)? {
        Input::Table(text) => Census::new(Table::new(text)?, MAX_LIVE_BLOCKS).count_all(),
        // The limit on values leaves no room for so many.
        Input::Pickle(_) | Input::Json(_) => Ok(()),
    }
}

fn is_ours(document: &Document) -> bool {
    let format = document.dict(document.root, "").and_then(|root| root.text("format"));
    format.is_ok_and(|format| &**format == vramp_snapshot::FORMAT_NAME)
}
