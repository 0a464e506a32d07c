//! What a good file leaves unsaid.

use std::fmt;

/// Something to know when judging figures that come from a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Note {
    Unfinished,
    #[non_exhaustive]
    OtherPeak {
        recorded: u64,
    },
    #[non_exhaustive]
    LateStart {
        blocks: usize,
        bytes: u64,
    },
    #[non_exhaustive]
    HeldForOtherStreams {
        blocks: usize,
    },
    #[non_exhaustive]
    NotInSegments {
        blocks: usize,
    },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted =
            |blocks| if blocks == 1 { "1 block".into() } else { format!("{blocks} blocks") };
        match *self {
            Self::Unfinished => f.write_str(
                "the recording has no `end` row: its program was killed, is still running or \
                 filled the disk",
            ),
            Self::OtherPeak { recorded } => write!(
                f,
                "the recorder saw a peak of {recorded} bytes, which these rows do not give; some \
                 were changed or removed"
            ),
            Self::LateStart { blocks, bytes } => write!(
                f,
                "the history starts late, with {bytes} bytes live in {}; PyTorch's memory \
                 includes what it had cached by then, and its driver calls do not",
                counted(blocks)
            ),
            Self::HeldForOtherStreams { blocks } => write!(
                f,
                "PyTorch held back {} for other streams; a snapshot does not name those, so a \
                 replay holds back none",
                counted(blocks)
            ),
            Self::NotInSegments { blocks } => write!(
                f,
                "the history and the segments disagree on {} at the end; the history is followed",
                counted(blocks)
            ),
        }
    }
}
