//! How much a file may hold. Real files stay far below each of these.

/// The most streams that a trace may use.
pub const MAX_STREAMS: usize = 4096;
pub(crate) const MAX_POOLS: usize = 4096;
pub(crate) const MAX_LIVE_BLOCKS: usize = 1 << 24;
/// Once so many blocks are live, it is worth [looking ahead](crate::check_live_blocks) for a row that
/// passes the limit on them. Reading or replaying up to that row would take minutes and gigabytes.
pub const MANY_LIVE_BLOCKS: usize = 1 << 17;

/// A trace or log is never held whole, so this only bounds the time.
pub(crate) const MAX_TABLE_BYTES: u64 = 64 << 30;
pub(crate) const MAX_ROW_BYTES: u64 = 64 << 10;
/// A quoted field may hold line ends. A row with more lines than this has a stray quote.
pub(crate) const MAX_ROW_LINES: usize = 32;
/// Titles and blank lines may stand above the header, up to this line.
pub(crate) const LAST_HEADER_LINE: u64 = 100;
/// Twice the rows of a spreadsheet, which may save all of its empty ones.
pub(crate) const MAX_BLANK_RUN: u64 = 1 << 21;

pub(crate) const MAX_SNAPSHOT_BYTES: u64 = 2 << 30;
/// How many times longer than its gzip a file may be, once it is past `FREE_EXPANSION`.
pub(crate) const MAX_EXPANSION: u64 = 500;
pub(crate) const FREE_EXPANSION: u64 = 32 << 20;
pub(crate) const MAX_NESTING: u8 = 32;
pub(crate) const MAX_VALUES: usize = 1 << 28;
pub(crate) const MAX_TEXTS: usize = 1 << 22;
/// A pickle may refer to a value many times. This is how often, on average, each may be visited.
pub(crate) const VISITS_PER_VALUE: usize = 32;
/// Longer names of files and functions are shortened.
pub(crate) const MAX_NAME_BYTES: usize = 1024;
/// The outer frames of a deeper stack are left out.
pub(crate) const MAX_FRAMES: usize = 256;
