//! What identifies and bounds the JSON format.

/// The version of the JSON format that this crate writes, and the highest that it reads.
pub const VERSION: u64 = 1;
/// The longest file that is read. It has room for some ten million blocks.
pub const MAX_FILE_BYTES: u64 = 2 << 30;
/// What the JSON format has under the key `format`.
pub const FORMAT_NAME: &str = "vramp-snapshot";
