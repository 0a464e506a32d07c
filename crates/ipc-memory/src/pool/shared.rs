//! A buffer that consumers may be reading.

use std::fmt;
use std::sync::Arc;

use device_cache::{Buffer, Pod, TypedBuffer, View};
use gpu_sys::LegacyHandle;
use gpu_sys::sync::Deadline;

use super::Core;
use super::tickets::IssuedTicket;
use crate::error::{check_not_forked, require};
use crate::internals::INTERNALS;
use crate::{Error, ErrorKind, Refused, Result, Ticket};

/// A buffer of a [`SharedPool`](crate::SharedPool) that tickets can be issued for, and that its
/// producer can still read.
///
/// It may be dropped at once. Its memory is reused only after each ticket has expired, or has been
/// opened and released after the consumer's work.
pub struct Shared {
    core: Arc<Core>,
    bytes: TypedBuffer<u8>,
}

impl Shared {
    pub(super) fn new(core: Arc<Core>, buffer: Buffer) -> Self {
        Self { core, bytes: buffer.into_typed().expect("any buffer is an array of bytes") }
    }

    /// Its bytes as plain data, for kernels, cuBLAS and copies on any stream.
    pub fn view<T: Pod>(&self) -> Result<View<'_, T>> {
        Ok(self.bytes.as_view().cast()?)
    }

    /// A ticket for one consumer. It opens once the work queued on the buffer so far has finished.
    pub fn ticket(&self) -> Result<Ticket> {
        let (core, ready, block) = (&*self.core, self.fence()?, self.ptr());
        let mut table = core.table();
        // Under the lock, so that the thread cannot have made its last round.
        require(!core.signals.is_stopping(), ErrorKind::Closed)?;
        let generation = table.tickets.next_number();
        let (segment, memory) = table.segment_of(block);
        let (device, offset, len) = (core.device.uuid(), block - memory.ptr, self.len() as u64);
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
        let (_, segment) = table.segment_of(self.ptr());
        Some((segment.legacy_handle()?, (self.ptr() - segment.ptr) as usize))
    }

    /// Waits until no ticket holds it, for at most the pool's timeout, and makes it writable again.
    ///
    /// It fails with [`PeerGone`](ErrorKind::PeerGone) if a consumer has left without releasing it.
    pub fn reclaim(self) -> Result<Buffer, Refused<Self>> {
        if let Err(error) = self.core.wait_for_consumers(self.ptr()) {
            return Err(error.returning(self));
        }
        let Self { core, bytes } = self;
        bytes.into_bytes().map_err(|refused| {
            Error::from(refused.error().clone())
                .returning(Self { core, bytes: refused.into_inner() })
        })
    }

    /// Waits as [`reclaim`](Self::reclaim) does, but not on this thread. That call then returns at once.
    #[cfg(feature = "async")]
    pub async fn released(&self) -> Result<()> {
        let (core, block) = (self.core.clone(), self.ptr());
        check_not_forked(&core.device)?;
        blocking::unblock(move || core.wait_for_consumers(block)).await
    }
}

impl Core {
    fn wait_for_consumers(&self, block: gpu_sys::DevicePtr) -> Result<()> {
        check_not_forked(&self.device)?;
        let (mut table, deadline) = (self.table(), Deadline::after(self.config.timeout));
        // The block is gone if the caller has given up meanwhile, and dropped the buffer.
        while table.has_block(block) && table.tickets_of(block).ok_or(ErrorKind::PeerGone)? > 0 {
            table = self.wait(table, deadline)?;
        }
        Ok(())
    }
}

impl std::ops::Deref for Shared {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        INTERNALS.untyped(&self.bytes)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shared").field(&**self).finish()
    }
}
