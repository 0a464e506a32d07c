//! Messages, and the sockets that carry them.

mod channel;
mod message;
mod socket;
mod ticket;

pub(crate) use channel::{Channel, Received};
pub(crate) use message::{Message, Refusal, Role};
pub(crate) use socket::{Bound, SocketFile, connect};
pub use ticket::Ticket;
