//! A buffer that consumers may be reading.

use std::fmt;
use std::sync::Arc;

use device_cache::Buffer;
use gpu_sys::LegacyHandle;
use gpu_sys::sync::Deadline;

use super::Core;
use super::tickets::IssuedTicket;
use crate::error::{check_not_forked, require};
use crate::{ErrorKind, Refused, Result, Ticket};

/// A buffer of a [`SharedPool`](crate::SharedPool) that tickets can be issued for, and that its
/// producer can still read.
///
/// It may be dropped at once. Its memory is reused only after each ticket has expired, or has been
/// opened and released after the consumer's work.
pub struct Shared {
    core: Arc<Core>,
    buffer: Buffer,
}

impl Shared {
    pub(super) fn new(core: Arc<Core>, buffer: Buffer) -> Self {
        Self { core, buffer }
    }

    /// A ticket for one consumer. It opens once the work queued on the buffer so far has finished.
    pub fn ticket(&self) -> Result<Ticket> {
        let (core, ready, block) = (&*self.core, self.buffer.fence()?, self.buffer.ptr());
        let mut table = core.table();
        // Under the lock, so that the thread cannot have made its last round.
        require(!core.signals.is_stopping(), ErrorKind::Closed)?;
        let generation = table.tickets.next_number();
        let (segment, memory) = table.segment_of(block);
        let (device, offset, len) =
            (core.device.uuid(), block - memory.ptr, self.buffer.len() as u64);
        let ticket = Ticket { device, pool: core.id, segment, offset, len, generation };
        table.add_ticket(block);
        table.tickets.put(IssuedTicket {
            ticket,
            block,
            ready,
            expiry: Deadline::after(core.config.ticket_lifetime),
        });
        drop(table);
        core.signals.waker.wake();
        Ok(ticket)
    }

    /// In a [legacy](crate::Backing::Legacy) pool, its segment's handle and its offset there, for a
    /// program that does not use this crate. Keep the buffer until that one has closed the handle.
    pub fn legacy_handle(&self) -> Option<(LegacyHandle, usize)> {
        check_not_forked(&self.core.device).ok()?;
        let table = self.core.table();
        let (_, segment) = table.segment_of(self.buffer.ptr());
        Some((segment.legacy_handle()?, (self.buffer.ptr() - segment.ptr) as usize))
    }

    /// Waits until no ticket holds it, for at most the pool's timeout, and makes it writable again.
    ///
    /// It fails with [`PeerGone`](ErrorKind::PeerGone) if a consumer has left without releasing it.
    pub fn reclaim(self) -> Result<Buffer, Refused<Self>> {
        match self.wait_for_consumers() {
            Ok(()) => Ok(self.buffer),
            Err(error) => Err(error.returning(self)),
        }
    }

    fn wait_for_consumers(&self) -> Result<()> {
        check_not_forked(&self.core.device)?;
        let (mut table, deadline) = (self.core.table(), Deadline::after(self.core.config.timeout));
        while table.tickets_of(self.buffer.ptr()).ok_or(ErrorKind::PeerGone)? > 0 {
            table = self.core.wait(table, deadline)?;
        }
        Ok(())
    }
}

impl std::ops::Deref for Shared {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shared").field(&self.buffer).finish()
    }
}
