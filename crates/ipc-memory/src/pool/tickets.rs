//! The tickets that nobody has opened yet.

use std::collections::BTreeMap;
use std::time::Duration;

use device_cache::Fence;
use gpu_sys::DevicePtr;
use gpu_sys::sync::Deadline;

use crate::Ticket;

/// A ticket as its pool knows it. It holds its block.
pub(super) struct IssuedTicket {
    pub ticket: Ticket,
    pub block: DevicePtr,
    /// The producer's work on the buffer.
    pub ready: Fence,
    pub expiry: Deadline,
}

#[derive(Default)]
pub(super) struct Tickets {
    /// By generation, and so by expiry.
    unopened: BTreeMap<u64, IssuedTicket>,
    numbers: u64,
}

impl Tickets {
    /// A number that no ticket or segment of the pool has had.
    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn unopened(&self) -> usize {
        self.unopened.len()
    }

    pub fn put(&mut self, issued: IssuedTicket) {
        self.unopened.insert(issued.ticket.generation, issued);
    }

    /// Takes the one that is the same in every field.
    pub fn take(&mut self, ticket: &Ticket) -> Option<IssuedTicket> {
        let is_valid =
            |issued: &&IssuedTicket| issued.ticket == *ticket && !issued.expiry.has_passed();
        self.unopened.get(&ticket.generation).filter(is_valid)?;
        self.unopened.remove(&ticket.generation)
    }

    /// Takes the oldest, if it has expired or `all` are wanted.
    pub fn take_expired(&mut self, all: bool) -> Option<IssuedTicket> {
        let oldest = self.unopened.first_entry();
        oldest.filter(|it| all || it.get().expiry.has_passed()).map(|it| it.remove())
    }

    pub fn until_next_expiry(&self) -> Option<Duration> {
        self.unopened.values().next().map(|issued| issued.expiry.left())
    }
}
