//! Reading a file of any kind.

use std::fmt;
use std::io::Read;

use vramp_snapshot::Snapshot;

use crate::document::Document;
use crate::input::Input;
use crate::table::Table;
use crate::{Cause, Error, Reader, Still, torch};

/// The kinds of file that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A trace of ours, of any version.
    Trace,
    /// A log of RMM's `logging_resource_adaptor`.
    Rmm,
    /// A memory snapshot of PyTorch, as a pickle or as JSON.
    Torch,
    /// A snapshot of ours, as JSON.
    Snapshot,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Trace => "trace",
            Self::Rmm => "RMM log",
            Self::Torch => "PyTorch snapshot",
            Self::Snapshot => "vramp snapshot",
        })
    }
}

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
        torch::read(&document, device)
    }

    /// The calls, or an error that says how to get some.
    pub fn into_reader(self) -> Result<Reader<'a>, Error> {
        match self {
            Self::Calls(reader) => Ok(reader),
            Self::Still(still) => Err(still.into()),
        }
    }
}

fn is_ours(document: &Document) -> bool {
    let format = document.dict(document.root, "").and_then(|root| root.text("format"));
    format.is_ok_and(|format| &**format == vramp_snapshot::FORMAT_NAME)
}
