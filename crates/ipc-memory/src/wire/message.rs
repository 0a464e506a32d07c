//! The messages, and their frame: `VRMP`, the version, the message in postcard's encoding, and a
//! CRC-32 of all that.
//!
//! The first six bytes keep their meaning in every version. postcard numbers variants and fields by
//! their order, so any change to the types here needs a new [`VERSION`].

use postcard::fixint;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Error, ErrorKind, Result, Ticket, VERSION};

/// No message is longer.
pub(super) const MAX_LEN: usize = 128;
const MAGIC: [u8; 4] = *b"VRMP";

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Pool,
    Allocation,
    Connection,
    Pages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    AccessDenied,
    Busy,
    WrongService,
    Malformed,
    StaleTicket,
    OutOfMemory,
    Quota,
    Failed,
}

/// A client numbers its requests from one, and names what it got by that number.
///
/// It is `Copy`, so no length that a peer claims can make the decoder allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[rustfmt::skip]
pub(crate) enum Message {
    /// Never sent on our sockets. `padding` is zero, and makes the frame [`Ticket::LEN`] bytes long.
    Ticket { padding: u8, #[serde(with = "TicketFields")] ticket: Ticket },
    /// The first message of both sides. A pool or a page server gives an `id` that no other has.
    Hello { role: Role, id: u64, device: [u8; 16] },
    /// With request zero, the service then hangs up.
    Refused { request: u64, reason: Refusal },
    /// The sender has finished with all that it was given, and has unmapped it.
    Goodbye,
    Open { request: u64, #[serde(with = "TicketFields")] ticket: Ticket, has_segment: bool },
    Allocate { request: u64, len: u64 },
    /// The memory is ready. A page's descriptor comes with it, unless the client has the segment.
    /// Plain memory has the bytes of its `cuIpcGetMemHandle` handle in `legacy` instead.
    Granted { request: u64, segment_len: u64, #[serde(with = "serde_bytes")] legacy: Option<[u8; 64]> },
    /// The client has not used what it asked for, and will not.
    Cancelled { request: u64 },
    /// The client's work on it has finished.
    Released { request: u64 },
    Retire { segment: u64 },
    Unmapped { segment: u64 },
    /// One of a connection's two pages, with its descriptor: the send side's, then the other.
    Offer { len: u64 },
    Mapped,
    Sent { len: u64 },
    Taken,
    /// Begins a handle for memory that is shared in place. Never sent on our sockets. Its numbers
    /// have a fixed width, so that a reader knows where the frame ends.
    Pages {
        #[serde(with = "fixint::le")] server: u64,
        #[serde(with = "fixint::le")] count: u64,
        #[serde(with = "fixint::le")] checksum: u64,
    },
    /// Asks for the descriptor of such a page. A client that `tells` will answer recalls about it.
    Fetch { request: u64, page: u64, tells: bool },
    /// The client will keep such pages mapped, and answer recalls. The server says it back.
    Keep,
    /// The client is to unmap those that it has closed, and then say it back.
    Recall { number: u64 },
    /// Before that answer, the client names each page that it still has open.
    StillOpen { page: u64 },
}

/// A ticket's fields at a fixed width. [`Ticket`] itself has no serde traits, which would let a
/// program send it without the version and the checksum.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Ticket")]
#[rustfmt::skip]
struct TicketFields {
    device: [u8; 16],
    #[serde(with = "fixint::le")] pool: u64,
    #[serde(with = "fixint::le")] segment: u64,
    #[serde(with = "fixint::le")] offset: u64,
    #[serde(with = "fixint::le")] len: u64,
    #[serde(with = "fixint::le")] generation: u64,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let frame = (MAGIC, VERSION.to_le_bytes(), self);
        let mut bytes = postcard::to_allocvec(&frame).expect("postcard encodes every field");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(frame: &[u8]) -> Result<Self> {
        use ErrorKind::Malformed;
        let ((magic, version), rest): (([u8; 4], _), _) =
            postcard::take_from_bytes(frame).or(Err(Malformed("cut short")))?;
        let version = u16::from_le_bytes(version);
        require(magic == MAGIC, Malformed("not of this library"))?;
        require(version == VERSION, ErrorKind::Version(version))?;
        require(frame.len() <= MAX_LEN, Malformed("too long"))?;
        let (fields, checksum) = rest.split_last_chunk().ok_or(Malformed("cut short"))?;
        let is_whole = crc32fast::hash(&frame[..frame.len() - 4]) == u32::from_le_bytes(*checksum);
        require(is_whole, Malformed("altered or cut short"))?;
        // postcard lets trailing bytes and padded numbers pass.
        let message = postcard::from_bytes(fields).ok().filter(|it: &Self| it.encode() == frame);
        Ok(message.ok_or(Malformed("of an unknown kind or length"))?)
    }

    /// The error for a message that is not the one expected.
    pub fn out_of_place(self) -> Error {
        match self {
            Self::Refused { reason, .. } => reason.into(),
            Self::Goodbye => ErrorKind::Closed.into(),
            _ => ErrorKind::Malformed("out of place").into(),
        }
    }
}

impl From<Refusal> for Error {
    fn from(reason: Refusal) -> Self {
        Self::from(match reason {
            Refusal::AccessDenied => ErrorKind::AccessDenied,
            Refusal::Busy => ErrorKind::Busy,
            Refusal::WrongService => ErrorKind::WrongService,
            Refusal::Malformed => ErrorKind::Malformed("refused by the peer as malformed"),
            Refusal::StaleTicket => ErrorKind::StaleTicket,
            Refusal::OutOfMemory => ErrorKind::OutOfMemory,
            Refusal::Quota => ErrorKind::Quota,
            Refusal::Failed => ErrorKind::PeerFailed,
        })
    }
}

impl From<Error> for Refusal {
    /// What to tell a peer whose request failed here.
    fn from(error: Error) -> Self {
        tracing::warn!(%error, "a peer's request failed");
        if error.kind() == &ErrorKind::OutOfMemory { Self::OutOfMemory } else { Self::Failed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame with a right header and checksum, which random bytes would never have.
    fn framed(kind: u8, fields: &[u8]) -> Vec<u8> {
        let mut frame = [&MAGIC[..], &VERSION.to_le_bytes(), &[kind], fields].concat();
        frame.extend(crc32fast::hash(&frame).to_le_bytes());
        frame
    }

    #[test]
    fn every_kind_decodes_to_what_encodes_the_same_and_no_damage_goes_unnoticed() {
        // The fourth byte is the length of a legacy handle, where a message has one.
        let fields = [1, 0, 1, 64].repeat(MAX_LEN);
        let mut kinds = 0;
        for kind in 0..32 {
            let mut frames = (0..MAX_LEN).map(|len| framed(kind, &fields[..len]));
            let Some(frame) = frames.find(|frame| Message::decode(frame).is_ok()) else { continue };
            kinds += 1;
            assert_eq!(Message::decode(&frame).unwrap().encode(), frame);
            assert!((0..frame.len()).all(|len| Message::decode(&frame[..len]).is_err()));
            for bit in 0..frame.len() * 8 {
                let mut altered = frame.clone();
                altered[bit / 8] ^= 1 << (bit % 8);
                assert!(Message::decode(&altered).is_err());
            }
        }
        assert_eq!(kinds, 20);
    }

    #[test]
    fn the_longest_message_fits() {
        let message =
            Message::Granted { request: u64::MAX, segment_len: u64::MAX, legacy: Some([7; 64]) };
        assert_eq!(Message::decode(&message.encode()), Ok(message));
    }

    #[test]
    fn the_decoder_takes_any_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let (kind, len) = (random.u8(..21), random.usize(..140));
            // Small values pass the checks of flags and counts, and so reach the later fields.
            let byte = |_| if random.bool() { random.u8(..4) } else { random.u8(..) };
            let fields = Vec::from_iter((0..len).map(byte));
            for frame in [framed(kind, &fields), fields] {
                match Message::decode(&frame) {
                    Ok(message) => assert_eq!(message.encode(), frame),
                    Err(error) => {
                        assert!(matches!(error.kind(), ErrorKind::Malformed(_)), "{frame:?}");
                    }
                }
            }
        }
    }
}
