//! What names a shared buffer in another process.

use std::fmt;
use std::str::FromStr;

use super::Message;
use crate::{Error, ErrorKind, Result};

/// The right to [open](crate::Importer::open) a shared buffer once.
///
/// It is plain data: send its [bytes](Self::to_bytes), or its text from `Display`, by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(crate) device: [u8; 16],
    pub(crate) pool: u64,
    pub(crate) segment: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) generation: u64,
}

impl Ticket {
    /// The length of its bytes.
    pub const LEN: usize = 68;

    /// The [UUID](gpu_sys::Device::uuid) of the device that holds the buffer.
    pub fn device_uuid(&self) -> [u8; 16] {
        self.device
    }

    /// Where the buffer begins in its segment.
    pub fn offset(&self) -> usize {
        self.offset as usize
    }

    /// The buffer's length in bytes.
    pub fn size(&self) -> usize {
        self.len as usize
    }

    /// Its number in its pool, which is never used again.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Its bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let frame = Message::Ticket { padding: 0, ticket: *self }.encode();
        frame.try_into().expect("a ticket has a fixed length")
    }

    /// Refuses bytes that are cut short, altered, or of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match Message::decode(bytes)? {
            Message::Ticket { padding: 0, ticket } => Ok(ticket),
            _ => Err(ErrorKind::Malformed("of another kind than expected").into()),
        }
    }
}

/// Its bytes in hexadecimal.
impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(pair[0])? * 16 + digit(*pair.get(1)?)?) as u8);
        let bytes: Option<Vec<_>> = text.trim().as_bytes().chunks(2).map(byte).collect();
        Self::from_bytes(&bytes.ok_or(ErrorKind::Malformed("not in pairs of hexadecimal digits"))?)
    }
}
