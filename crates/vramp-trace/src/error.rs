//! What can be wrong with a trace.

use crate::MAX_STREAMS;
use crate::lines::MAX_LINE;

/// A trace that cannot be read, with the place and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    pub(crate) line: Option<u64>,
    pub(crate) cause: Cause,
}

impl Error {
    /// The line, counted from one, unless the whole file is at fault.
    pub fn line(&self) -> Option<u64> {
        self.line
    }

    /// What is wrong.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self { line: None, cause }
    }
}

/// What is wrong with a trace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Cause {
    #[error("cannot read: {0}")]
    Io(std::io::Error),
    #[error("not a trace: no header with the columns op, id, bytes and stream")]
    NoHeader,
    #[error("the header has two columns named `{0}`")]
    RepeatedColumn(&'static str),
    #[error("the line is longer than {MAX_LINE} bytes")]
    LineTooLong,
    #[error("the row has {found} fields, but the header has {expected}")]
    #[non_exhaustive]
    TooManyFields { found: usize, expected: usize },
    #[error("unknown op {0:?}: expected alloc, free, use or sync")]
    UnknownOp(String),
    #[error("`{0}` is missing")]
    MissingField(&'static str),
    #[error("`{0}` must be empty for this op")]
    UnexpectedField(&'static str),
    #[error("`{column}` is {text:?}: expected a whole number below 2^64, in plain digits")]
    #[non_exhaustive]
    BadNumber { column: &'static str, text: String },
    #[error("block {id} is still live, from line {since}")]
    #[non_exhaustive]
    AlreadyLive { id: u64, since: u64 },
    #[error("block {0} is not live: it was never allocated, or is freed already")]
    NotLive(u64),
    #[error("`{column}` is {found}, but the alloc on line {since} has {expected}")]
    #[non_exhaustive]
    Mismatch { column: &'static str, found: u64, expected: u64, since: u64 },
    #[error("the trace uses more than {MAX_STREAMS} streams")]
    TooManyStreams,
}
