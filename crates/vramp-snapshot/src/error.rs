//! Why a snapshot cannot be read or written.

use crate::{MAX_FILE_BYTES, VERSION};

/// Why a snapshot cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be opened, read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// It is longer than [`MAX_FILE_BYTES`].
    #[error("the file is larger than a snapshot may be, which is {} GiB", MAX_FILE_BYTES >> 30)]
    TooLarge,
    /// It is some other kind of file.
    #[error("not a vramp snapshot, which is JSON with \"format\": \"vramp-snapshot\"")]
    NotASnapshot,
    /// It has a version that this crate does not know.
    #[error("the snapshot has version {0}, and this vramp reads version {VERSION}")]
    UnknownVersion(u64),
    /// It ends too early.
    #[error("the snapshot is cut off")]
    CutOff,
    /// Its syntax is wrong, or a field is missing or of the wrong type. The text has the place.
    #[error("bad snapshot: {0}")]
    Malformed(String),
    /// Its figures contradict each other.
    #[error("bad snapshot: in {place}, {cause}")]
    #[non_exhaustive]
    Inconsistent {
        /// The pool at fault.
        place: String,
        /// What is wrong there.
        cause: String,
    },
}
