//! What can be wrong with a file.

use std::fmt;

use crate::limits::{
    LAST_HEADER_LINE, MAX_BLANK_RUN, MAX_EXPANSION, MAX_LIVE_BLOCKS, MAX_NESTING, MAX_POOLS,
    MAX_ROW_BYTES, MAX_ROW_LINES, MAX_SNAPSHOT_BYTES, MAX_STREAMS, MAX_TABLE_BYTES, MAX_TEXTS,
    MAX_VALUES,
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
        cause.into_error(None)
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
pub enum Cause {
    /// Reading failed.
    #[error("cannot read: {0}")]
    Io(std::io::Error),
    /// It holds nothing.
    #[error("the file is empty")]
    Empty,
    /// It ends early, as the text says.
    #[error("the file is cut off: {0}")]
    CutOff(&'static str),
    /// It is a kind of file that is not read, such as a spreadsheet.
    #[error("this is {0}")]
    OtherFormat(&'static str),
    /// No known header is near its start.
    #[error(
        "not a trace, an RMM log or a snapshot: the first {LAST_HEADER_LINE} lines have no header \
         op,id,bytes,stream or Action,Pointer,Size,Stream, in UTF-8 or in UTF-16 with a byte-order \
         mark"
    )]
    NoHeader,
    /// The header lacks this column.
    #[error("the header has no column `{0}`")]
    MissingColumn(&'static str),
    /// The header has this column twice.
    #[error("the header has two columns named `{0}`")]
    RepeatedColumn(&'static str),
    /// A later row is a header too.
    #[error("the header is repeated; if two files were joined, read each by itself")]
    RepeatedHeader,
    /// A row is longer than the header.
    #[error("the row has {found} fields, but the header has {expected}")]
    #[non_exhaustive]
    TooManyFields {
        /// What the row has.
        found: usize,
        /// What the header has.
        expected: usize,
    },
    /// A size has a thousands separator that splits its field.
    #[error("a comma seems to cut the size in two; write it in plain digits")]
    CutSize,
    /// A quoted field has no end.
    #[error("a quote is never closed")]
    OpenQuote,
    /// A quoted field has too many lines.
    #[error(
        "the row has more than {MAX_ROW_LINES} lines inside quotes, which is beyond the limit; look \
         for a stray quote"
    )]
    TooManyLines,
    /// A row names no known operation.
    #[error("unknown `{column}` {text:?}: expected {expected}")]
    #[non_exhaustive]
    UnknownOp {
        /// The field's column.
        column: &'static str,
        /// What the field holds.
        text: String,
        /// What would be right.
        expected: &'static str,
    },
    /// This field is needed, and empty.
    #[error("`{0}` is missing")]
    MissingField(&'static str),
    /// This field has no meaning in its row, and is not empty.
    #[error("`{0}` must be empty for this op")]
    UnexpectedField(&'static str),
    /// A field is no whole number.
    #[error("`{column}` is {text:?}: expected a whole number below 2^64, in plain digits")]
    #[non_exhaustive]
    BadNumber {
        /// The field's column.
        column: &'static str,
        /// What the field holds.
        text: String,
    },
    /// A number was rounded, as spreadsheets do.
    #[error(
        "`{column}` is {text:?}, which may have lost digits; use the original file, or format the \
         column as a whole number before saving"
    )]
    #[non_exhaustive]
    LostDigits {
        /// The field's column.
        column: &'static str,
        /// What the field holds.
        text: String,
    },
    /// A field is no address.
    #[error("`{column}` is {text:?}: expected an address such as 0x7f00")]
    #[non_exhaustive]
    BadAddress {
        /// The field's column.
        column: &'static str,
        /// What the field holds.
        text: String,
    },
    /// An id is allocated twice.
    #[error("block {} is still live, from {since}", Handle(*id))]
    #[non_exhaustive]
    AlreadyLive {
        /// The block's id.
        id: u64,
        /// Where it was allocated.
        since: Place,
    },
    /// This id names no live block.
    #[error("block {} is not live: it was never allocated, or is freed already", Handle(*.0))]
    NotLive(u64),
    /// A row disagrees with its block's allocation.
    #[error("the {what} is {found}, but the allocation at {since} has {expected}")]
    #[non_exhaustive]
    Mismatch {
        /// What differs.
        what: &'static str,
        /// What the row has.
        found: u64,
        /// What the allocation has.
        expected: u64,
        /// Where it was allocated.
        since: Place,
    },
    /// The trace is of a later release.
    #[error("the trace has version {0}, but this release reads only 1 and 2")]
    UnknownVersion(u64),
    /// This id names no open pool.
    #[error("pool {0} is not open: it was never declared, or is closed already")]
    NoSuchPool(u64),
    /// The rows come in an order that no program could have made.
    #[error("{0}")]
    OutOfOrder(&'static str),
    /// The pickle is damaged.
    #[error("damaged pickle: {0}")]
    BadPickle(&'static str),
    /// The pickle has this opcode, which would build an object or run code.
    #[error(
        "the pickle is not plain data (opcode {0:#04x}); a snapshot has only dicts, lists, \
         strings and numbers, and nothing else is loaded"
    )]
    NotPlainData(u8),
    /// The JSON is damaged.
    #[error("bad JSON: {0}")]
    BadJson(String),
    /// One of vramp's own snapshots cannot be opened.
    #[error(transparent)]
    Snapshot(vramp_snapshot::Error),
    /// The data is sound, but is something else.
    #[error("not a memory snapshot: expected a dict with `segments`")]
    NotASnapshot,
    /// A snapshot's value has another type than it should.
    #[error("`{key}` is not {expected}")]
    #[non_exhaustive]
    WrongType {
        /// The value's key.
        key: &'static str,
        /// What would be right.
        expected: &'static str,
    },
    /// Two parts of a snapshot disagree.
    #[error("the snapshot contradicts itself: {0}")]
    Contradiction(&'static str),
    /// The history needs entries of this kind, and has none.
    #[error(
        "the history has no {0} entries, so it cannot be followed; take them out of `skip_actions`"
    )]
    Skipped(&'static str),
    /// The snapshot has no calls. The text says how to get some.
    #[error("the snapshot has no history, so it can be drawn but not replayed; {0}")]
    NoHistory(&'static str),
    /// The snapshot covers these devices, and none was chosen.
    #[error("the snapshot covers the devices {0:?}; choose one")]
    SeveralDevices(Vec<u64>),
    /// The chosen device is not in the snapshot.
    #[error("the snapshot has nothing on device {wanted}, only on {present:?}")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The one chosen.
        wanted: u64,
        /// Those that it has.
        present: Vec<u64>,
    },
    /// The file passes a limit.
    #[error("beyond a limit: {0}")]
    Beyond(Limit),
}

/// A limit that a file has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    /// On different streams.
    #[error("more than {MAX_STREAMS} streams")]
    Streams,
    /// On pools that are open at once.
    #[error("more than {MAX_POOLS} pools are open at once")]
    Pools,
    /// On blocks that are live at once.
    #[error("more than {MAX_LIVE_BLOCKS} blocks are live at once")]
    LiveBlocks,
    /// On the sum of their sizes.
    #[error("the live blocks add up to 2^64 bytes or more")]
    LiveBytes,
    /// On a row's bytes.
    #[error("the row is longer than {MAX_ROW_BYTES} bytes")]
    RowLength,
    /// On blank rows in a run.
    #[error("more than {MAX_BLANK_RUN} blank rows follow each other")]
    BlankRows,
    /// On the bytes of a trace or a log.
    #[error("more than {} GiB of text", MAX_TABLE_BYTES >> 30)]
    TableSize,
    /// On the bytes of a snapshot.
    #[error("the snapshot is longer than {} GiB", MAX_SNAPSHOT_BYTES >> 30)]
    SnapshotSize,
    /// On how far a gzip unpacks.
    #[error(
        "the file is over {MAX_EXPANSION} times as long as its gzip; unpack it first if you trust it"
    )]
    Expansion,
    /// On the depth of a snapshot's values.
    #[error("values are nested more than {MAX_NESTING} deep")]
    Nesting,
    /// On their number.
    #[error("the snapshot has more than {MAX_VALUES} values")]
    Values,
    /// On its different strings.
    #[error("the snapshot has more than {MAX_TEXTS} different strings")]
    Texts,
    /// On how often a pickle refers to the same data.
    #[error("the snapshot refers to the same data over and over")]
    Repetition,
}

impl Cause {
    pub(crate) fn at(self, place: Place) -> Error {
        self.into_error(Some(place))
    }

    /// A check that runs ahead of the reader reports through its input, and knows the place itself.
    fn into_error(self, place: Option<Place>) -> Error {
        match self {
            Self::Io(error) => {
                error.downcast().unwrap_or_else(|error| Error { place, cause: Self::Io(error) })
            }
            cause => Error { place, cause },
        }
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
