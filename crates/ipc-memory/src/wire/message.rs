//! The messages, and their frame: `VRMP`, the version, the kind, the fields, and a CRC-32 of all that.
//!
//! The first six bytes keep their meaning in every version.

use gpu_sys::LegacyHandle;

use super::fields::Field;
use crate::error::require;
use crate::{Error, ErrorKind, Result, Ticket};

pub(crate) const VERSION: u16 = 1;
/// No message is longer.
pub(super) const MAX_LEN: usize = 128;
const MAGIC: [u8; 4] = *b"VRMP";

/// Defines an enum whose variants travel as a number and their fields.
macro_rules! on_the_wire {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$about:meta])* $number:literal $variant:ident $({ $($field:ident: $type:ty),* })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name {
            $($(#[$about])* $variant $({ $($field: $type),* })?,)*
        }

        impl Field for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        u16::to_le_bytes($number).put(bytes);
                        $($($field.put(bytes);)*)?
                    })*
                }
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match u16::from_le_bytes(Field::take(bytes)?) {
                    $($number => Some(Self::$variant $({ $($field: Field::take(bytes)?),* })?),)*
                    _ => None,
                }
            }
        }
    };
}

on_the_wire! {
    /// What a socket is for.
    Role {
        1 Pool,
        2 Allocation,
        3 Connection,
        4 Pages,
    }
}

on_the_wire! {
    Refusal {
        1 AccessDenied,
        2 Busy,
        3 WrongService,
        4 Malformed,
        5 StaleTicket,
        6 OutOfMemory,
        7 Quota,
        8 Failed,
    }
}

on_the_wire! {
    /// A client numbers its requests from one, and names what it got by that number.
    Message {
        /// Never sent on our sockets.
        1 Ticket { ticket: Ticket },
        /// The first message of both sides. A pool or a page server gives an `id` that no other has.
        2 Hello { role: Role, id: u64, device: [u8; 16] },
        /// With request zero, the service then hangs up.
        3 Refused { request: u64, reason: Refusal },
        /// The sender has finished with all that it was given, and has unmapped it.
        4 Goodbye,
        5 Open { request: u64, ticket: Ticket, has_segment: bool },
        6 Allocate { request: u64, len: u64 },
        /// The memory is ready. A page's descriptor comes with it, unless the client has the segment.
        7 Granted { request: u64, segment_len: u64, legacy: Option<LegacyHandle> },
        /// The client has not used what it asked for, and will not.
        8 Cancelled { request: u64 },
        /// The client's work on it has finished.
        9 Released { request: u64 },
        10 Retire { segment: u64 },
        11 Unmapped { segment: u64 },
        /// One of a connection's two pages, with its descriptor: the send side's, then the other.
        12 Offer { len: u64 },
        13 Mapped,
        14 Sent { len: u64 },
        15 Taken,
        /// Begins a handle for memory that is shared in place. Never sent on our sockets.
        16 Pages { server: u64, count: u64, checksum: u64 },
        /// Asks for the descriptor of such a page.
        17 Fetch { request: u64, page: u64 },
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_LEN);
        MAGIC.put(&mut bytes);
        VERSION.to_le_bytes().put(&mut bytes);
        self.put(&mut bytes);
        crc32fast::hash(&bytes).to_le_bytes().put(&mut bytes);
        bytes
    }

    pub fn decode(frame: &[u8]) -> Result<Self> {
        use ErrorKind::Malformed;
        let mut rest = frame;
        let (magic, version) = (Field::take(&mut rest), Field::take(&mut rest));
        let version = version.map(u16::from_le_bytes).ok_or(Malformed("cut short"))?;
        require(magic == Some(MAGIC), Malformed("not of this library"))?;
        require(version == VERSION, ErrorKind::Version(version))?;
        require(frame.len() <= MAX_LEN, Malformed("too long"))?;
        let (mut fields, checksum) = rest.split_last_chunk().ok_or(Malformed("cut short"))?;
        let is_whole = crc32fast::hash(&frame[..frame.len() - 4]) == u32::from_le_bytes(*checksum);
        require(is_whole, Malformed("altered or cut short"))?;
        let message = Self::take(&mut fields).filter(|_| fields.is_empty());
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
    fn framed(kind: u16, fields: &[u8]) -> Vec<u8> {
        let mut frame = [&MAGIC[..], &VERSION.to_le_bytes(), &kind.to_le_bytes(), fields].concat();
        frame.extend(crc32fast::hash(&frame).to_le_bytes());
        frame
    }

    #[test]
    fn every_kind_decodes_to_what_encodes_the_same_and_no_damage_goes_unnoticed() {
        let fields = [1, 0].repeat(MAX_LEN);
        let mut kinds = 0;
        for kind in 0..20 {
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
        assert_eq!(kinds, 17);
    }

    #[test]
    fn the_decoder_takes_any_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let (kind, len) = (random.u16(..19), random.usize(..140));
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
