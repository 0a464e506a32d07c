//! What can be wrong with a file.

use std::fmt;

use crate::limits::{
    LAST_HEADER_LINE, MAX_BLANK_RUN, MAX_EXPANSION, MAX_LIVE_BLOCKS, MAX_NESTING, MAX_POOLS,
    MAX_ROW_BYTES, MAX_SNAPSHOT_BYTES, MAX_STREAMS, MAX_TABLE_BYTES, MAX_VALUES,
};

/// A file that cannot be read, with the place and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}{cause}", place.map(|place| format!("{place}: ")).unwrap_or_default())]
pub struct Error {
    place: Option<Place>,
    cause: Cause,
}

impl Error {
    /// Where it is, unless the whole file is at fault.
    pub fn place(&self) -> Option<Place> {
        self.place
    }

    /// What is wrong.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self { place: None, cause }
    }
}

/// A place in a file. Lines count from one and the others from zero, as Python's indices do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// A line of text.
    Line(u64),
    /// A byte of a pickle, after decompression.
    Byte(usize),
    /// One of a snapshot's `segments`.
    Segment(usize),
    /// An entry of a device's history.
    Entry(usize),
    /// The time before the first entry of a history.
    Start,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Byte(offset) => write!(f, "byte {offset}"),
            Self::Segment(index) => write!(f, "segment {index}"),
            Self::Entry(index) => write!(f, "history entry {index}"),
            Self::Start => f.write_str("the start of the history"),
        }
    }
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Cause {
    #[error("cannot read: {0}")]
    Io(std::io::Error),
    #[error("the file is empty")]
    Empty,
    #[error("the file is cut off: {0}")]
    CutOff(&'static str),
    #[error("this is {0}")]
    OtherFormat(&'static str),
    #[error(
        "not a trace, an RMM log or a snapshot: the first {LAST_HEADER_LINE} lines have no header \
         op,id,bytes,stream or Action,Pointer,Size,Stream"
    )]
    NoHeader,
    #[error("the header has no column `{0}`")]
    MissingColumn(&'static str),
    #[error("the header has two columns named `{0}`")]
    RepeatedColumn(&'static str),
    #[error("the header is repeated; if two files were joined, read each by itself")]
    RepeatedHeader,
    #[error("the row has {found} fields, but the header has {expected}")]
    #[non_exhaustive]
    TooManyFields { found: usize, expected: usize },
    #[error("a comma seems to cut the size in two; write it in plain digits")]
    CutSize,
    #[error("a quote is never closed")]
    OpenQuote,
    #[error("unknown `{column}` {text:?}: expected {expected}")]
    #[non_exhaustive]
    UnknownOp { column: &'static str, text: String, expected: &'static str },
    #[error("`{0}` is missing")]
    MissingField(&'static str),
    #[error("`{0}` must be empty for this op")]
    UnexpectedField(&'static str),
    #[error("`{column}` is {text:?}: expected a whole number below 2^64, in plain digits")]
    #[non_exhaustive]
    BadNumber { column: &'static str, text: String },
    #[error(
        "`{column}` is {text:?}, which may have lost digits; use the original file, or format the \
         column as a whole number before saving"
    )]
    #[non_exhaustive]
    LostDigits { column: &'static str, text: String },
    #[error("`{column}` is {text:?}: expected an address such as 0x7f00")]
    #[non_exhaustive]
    BadAddress { column: &'static str, text: String },
    #[error("block {} is still live, from {since}", Handle(*id))]
    #[non_exhaustive]
    AlreadyLive { id: u64, since: Place },
    #[error("block {} is not live: it was never allocated, or is freed already", Handle(*.0))]
    NotLive(u64),
    #[error("the {what} is {found}, but the allocation at {since} has {expected}")]
    #[non_exhaustive]
    Mismatch { what: &'static str, found: u64, expected: u64, since: Place },
    #[error("the trace has version {0}, but this release reads only 1 and 2")]
    UnknownVersion(u64),
    #[error("pool {0} is not open: it was never declared, or is closed already")]
    NoSuchPool(u64),
    #[error("{0}")]
    OutOfOrder(&'static str),
    #[error("damaged pickle: {0}")]
    BadPickle(&'static str),
    #[error(
        "the pickle is not plain data (opcode {0:#04x}); a snapshot has only dicts, lists, \
         strings and numbers, and nothing else is loaded"
    )]
    NotPlainData(u8),
    #[error("bad JSON: {0}")]
    BadJson(String),
    #[error(transparent)]
    Snapshot(vramp_snapshot::Error),
    #[error("not a memory snapshot: expected a dict with `segments`")]
    NotASnapshot,
    #[error("`{key}` is not {expected}")]
    #[non_exhaustive]
    WrongType { key: &'static str, expected: &'static str },
    #[error("the snapshot contradicts itself: {0}")]
    Contradiction(&'static str),
    #[error("the snapshot has no history, so it can be drawn but not replayed; {0}")]
    NoHistory(&'static str),
    #[error("the snapshot covers the devices {0:?}; choose one")]
    SeveralDevices(Vec<u64>),
    #[error("the snapshot has nothing on device {wanted}, only on {present:?}")]
    #[non_exhaustive]
    NoSuchDevice { wanted: u64, present: Vec<u64> },
    #[error("beyond a limit: {0}")]
    Beyond(Limit),
}

/// A limit that a file has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Limit {
    #[error("more than {MAX_STREAMS} streams")]
    Streams,
    #[error("more than {MAX_POOLS} pools are open at once")]
    Pools,
    #[error("more than {MAX_LIVE_BLOCKS} blocks are live at once")]
    LiveBlocks,
    #[error("the live blocks add up to 2^64 bytes or more")]
    LiveBytes,
    #[error("the row is longer than {MAX_ROW_BYTES} bytes")]
    RowLength,
    #[error("more than {MAX_BLANK_RUN} blank rows follow each other")]
    BlankRows,
    #[error("more than {} GiB of text", MAX_TABLE_BYTES >> 30)]
    TableSize,
    #[error("the snapshot is longer than {} GiB", MAX_SNAPSHOT_BYTES >> 30)]
    SnapshotSize,
    #[error(
        "the file is over {MAX_EXPANSION} times as long as its gzip; unpack it first if you trust it"
    )]
    Expansion,
    #[error("values are nested more than {MAX_NESTING} deep")]
    Nesting,
    #[error("the snapshot has more than {MAX_VALUES} values")]
    Values,
    #[error("the snapshot refers to the same data over and over")]
    Repetition,
}

impl Cause {
    pub(crate) fn at(self, place: Place) -> Error {
        Error { place: Some(place), cause: self }
    }
}

impl From<Limit> for Cause {
    fn from(limit: Limit) -> Self {
        Self::Beyond(limit)
    }
}

impl From<std::io::Error> for Cause {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Self::CutOff("its gzip stream has no end"),
            _ => error.downcast().map_or_else(Self::Io, Self::Beyond),
        }
    }
}

/// An id or an address, as its file is likely to write it.
struct Handle(u64);

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 >> 32 == 0 { write!(f, "{}", self.0) } else { write!(f, "{:#x}", self.0) }
    }
}
