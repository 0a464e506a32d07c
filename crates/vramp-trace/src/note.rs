//! What a good file leaves unsaid.

use std::fmt;

use bytesize::ByteSize;

/// Something to know when judging figures that come from a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// The recording stops before its program's end.
    Unfinished,
    /// The rows do not give the peak that the recorder saw.
    #[non_exhaustive]
    OtherPeak {
        /// That peak, in bytes.
        recorded: u64,
    },
    /// Blocks were live before the history's first entry.
    #[non_exhaustive]
    LateStart {
        /// How many blocks.
        blocks: usize,
        /// Their total size.
        bytes: u64,
    },
    /// PyTorch put off some frees for streams that the snapshot does not name.
    #[non_exhaustive]
    HeldForOtherStreams {
        /// How many blocks.
        blocks: usize,
    },
    /// The history ends with other blocks than the segments show.
    #[non_exhaustive]
    NotInSegments {
        /// How many blocks.
        blocks: usize,
    },
    /// Some segments were asleep at the end. A history does not say since when.
    #[non_exhaustive]
    Asleep {
        /// Their total size.
        bytes: u64,
    },
    /// Segments had spilled to the host when a snapshot in PyTorch's format was taken.
    #[non_exhaustive]
    Spilled {
        /// Their bytes there.
        bytes: u64,
    },
    /// The history has no allocations.
    NoAllocations,
    /// It has no frees, although some of its blocks are gone at the end.
    NoFrees,
    /// It never shows PyTorch getting memory from the driver.
    NoGrowth,
    /// Its entries do not lead to the final segments, so PyTorch's own memory is known only at the end.
    #[non_exhaustive]
    UnknownSegments {
        /// What PyTorch held then, in bytes.
        reserved_at_end: u64,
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
            Self::Asleep { bytes } => write!(
                f,
                "{:.2} was asleep at the end, and counts as awake here, since PyTorch's history \
                 has no entry for a sleep: record a trace with VRAMP_CONF=record:PATH",
ByteSize(bytes)
            ),
            Self::Spilled { bytes } => write!(
                f,
                "{:.2} had spilled to the host at the end, and counts as reserved here, since \
                 PyTorch's history cannot tell host pages from the device's",
ByteSize(bytes)
            ),
            Self::OtherPeak { recorded } => write!(
                f,
                "the recorder saw a peak of {recorded} bytes, which these rows do not give; some \
                 were changed or removed"
            ),
            Self::LateStart { blocks, bytes } => write!(
                f,
                "the history starts late, with {:.2} live in {}; PyTorch's memory \
                 includes what it had cached by then, and its driver calls do not",
ByteSize(bytes),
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
            Self::NoAllocations => f.write_str(
                "the history has no `alloc` entries; if `skip_actions` left them out, the peak is wrong",
            ),
            Self::NoFrees => f.write_str(
                "the history has no frees; if `skip_actions` left them out, the peak is too high",
            ),
            Self::NoGrowth => f.write_str(
                "the cache never grows in this history, as in a steady job; but if `skip_actions` \
                 left out `segment_alloc`, PyTorch's peak and driver calls are wrong",
            ),
            Self::UnknownSegments { reserved_at_end } => write!(
                f,
                "the history's segment entries do not lead to the final segments, as with \
                 `skip_actions` or a block that vramp stitched; so the recorded allocator's peak and \
                 driver calls are unknown, and it held {:.2} at the end",
ByteSize(reserved_at_end)
            ),
        }
    }
}
