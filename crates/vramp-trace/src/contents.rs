//! Reading a file of any kind.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use vramp_snapshot::Snapshot;

use crate::document::Document;
use crate::input::Input;
use crate::table::Table;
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
            Input::Pickle(bytes) => Document::from_pickle(&bytes)?,
            Input::Json(bytes) => match Document::from_json(&bytes)? {
                document if is_ours(&document) => {
                    drop(document);
                    let snapshot = Snapshot::read(&bytes[..]).map_err(Cause::Snapshot)?;
                    return Ok(Self::Still(Still::from(&snapshot)));
                }
                document => document,
            },
        };
        Ok(match torch::read(&document, device)? {
            Recorded::History(cursor) => Self::Calls(Reader::from_history(*cursor)),
            Recorded::Still(still) => Self::Still(still),
        })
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
        Self::new(File::open(path).map_err(Cause::Io)?)
    }
}

impl<'a> Reader<'a> {
    /// Reads as [`Contents::read`] does, and refuses a snapshot with no history.
    pub fn new(input: impl Read + 'a) -> Result<Self, Error> {
        Contents::read(input, None)?.into_reader()
    }
}

fn is_ours(document: &Document) -> bool {
    let format = document.dict(document.root, "").and_then(|root| root.text("format"));
    format.is_ok_and(|format| &**format == vramp_snapshot::FORMAT_NAME)
}
