//! Messages, and the sockets that carry them.

mod channel;
mod message;
mod socket;

pub(crate) use channel::{Channel, Received};
pub(crate) use message::{Message, Refusal, Role, VERSION};
pub(crate) use socket::{Bound, SocketFile, connect};
