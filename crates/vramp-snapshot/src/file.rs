//! Reading and writing snapshots.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use serde::{Deserialize, Serialize};

use crate::{Error, FORMAT_NAME, MAX_FILE_BYTES, Snapshot, VERSION, pytorch};

/// The forms in which a snapshot is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Our own, which loses nothing.
    Json,
    /// A pickle for PyTorch's memory viewer.
    PyTorch,
    /// The summary that a snapshot prints as.
    Text,
}

impl Format {
    /// PyTorch's for a name that ends in `.pickle` or `.pkl`, text for `.txt`, and otherwise JSON.
    pub fn for_path(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("pickle" | "pkl") => Self::PyTorch,
            Some("txt") => Self::Text,
            _ => Self::Json,
        }
    }
}

#[derive(Serialize)]
struct Labelled<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    snapshot: &'a Snapshot,
}

#[derive(Deserialize)]
struct Label {
    format: Option<String>,
    version: Option<u64>,
}

impl Snapshot {
    /// Reads a file in the JSON format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(Error::TooLarge);
        }
        Self::read(file)
    }

    /// Reads the JSON format, and [checks](Self::check) the result. Unknown fields are ignored.
    pub fn read(input: impl Read) -> Result<Self, Error> {
        let (mut input, mut bytes) =
            (DecodeReaderBytes::new(input).take(MAX_FILE_BYTES + 1), Vec::new());
        // Most other files are told by their start, however long they are.
        input.by_ref().take(4096).read_to_end(&mut bytes)?;
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(Error::NotASnapshot);
        }
        input.read_to_end(&mut bytes)?;
        if input.limit() == 0 {
            return Err(Error::TooLarge);
        }
        // The label comes first, since another version may have any other fields.
        let Label { format, version } = parse(&bytes)?;
        match version.filter(|_| format.as_deref() == Some(FORMAT_NAME)) {
            None => return Err(Error::NotASnapshot),
            Some(VERSION) => {}
            Some(other) => return Err(Error::UnknownVersion(other)),
        }
        let snapshot: Self = parse(&bytes)?;
        snapshot.check().map(|()| snapshot)
    }

    /// Writes a file, in the format [that its name suggests](Format::for_path).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write(Format::for_path(path.as_ref()), File::create(&path)?)
    }

    /// Writes it in `format`, through a buffer.
    pub fn write(&self, format: Format, output: impl Write) -> Result<(), Error> {
        let mut output = BufWriter::new(output);
        match format {
            Format::Json => {
                let labelled = Labelled { format: FORMAT_NAME, version: VERSION, snapshot: self };
                serde_json::to_writer(&mut output, &labelled).map_err(std::io::Error::from)?;
                writeln!(output)?;
            }
            Format::PyTorch => pytorch::write(self, &mut output)?,
            Format::Text => write!(output, "{self}")?,
        }
        Ok(output.flush()?)
    }
}

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| match error.is_eof() {
        true => Error::CutOff,
        false => Error::Malformed(error.to_string()),
    })
}
