//! A pool whose buffers other processes can open.

mod block_table;
mod service;
mod shared;
mod tickets;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Condvar};
use std::time::Duration;

use device_cache::{ALIGNMENT, Buffer, Instance};
use gpu_sys::lock::{Mutex, MutexGuard, rank};
use gpu_sys::sync::Deadline;
use gpu_sys::{Device, DevicePtr, Stream};

use crate::error::{check_not_forked, check_same_device};
use crate::pacing::{poll_until, time_left};
use crate::registry::{self, Name};
use crate::segment::{Segment, granule};
use crate::server::{Server, Signals, random_id};
use crate::wire::Role;
use crate::{Config, ErrorKind, Refused, Result, Ticket};
use block_table::BlockTable;
pub use shared::Shared;
use tickets::{IssuedTicket, Tickets};

const RETRY_PAUSE: Duration = Duration::from_millis(5);

type TableGuard<'a> = MutexGuard<'a, rank::SharedPool, BlockTable>;

/// Memory that other processes can map, and the socket on which it is served. Clones share it.
///
/// A consumer can read and, with unsafe code, write the whole segment around a buffer that it opens.
/// So use one pool for each set of processes that may see the same data.
///
/// After the last clone's drop, tickets no longer open. Buffers stay valid on both sides.
#[derive(Clone)]
pub struct SharedPool {
    core: Arc<Core>,
    _server: Arc<Server>,
}

/// What the pool's handles, buffers and thread share.
struct Core {
    id: u64,
    device: Device,
    config: Config,
    /// Zeroes new segments.
    stream: Stream,
    signals: Arc<Signals>,
    table: Mutex<rank::SharedPool, BlockTable>,
    /// Signalled when a block has lost a holder, or a segment has gone.
    released: Condvar,
}

/// A pool's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PoolStats {
    /// Device memory held, in bytes.
    pub reserved_bytes: usize,
    /// Blocks that a buffer, a ticket, a consumer or unfinished work holds.
    pub held_blocks: usize,
    /// Tickets that nobody has opened yet.
    pub unopened_tickets: usize,
    /// Tickets that nobody opened in time.
    pub expired_tickets: u64,
    /// Segments ever made.
    pub segments_created: u64,
    /// Consumers that are connected.
    pub peers: usize,
    /// Consumers that died, aborted or broke the protocol.
    pub lost_peers: u64,
}

impl SharedPool {
    /// Makes an empty pool, and serves it on a Unix socket at `path` from a thread of its own.
    pub fn bind(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        let (stream, signals, id) = (device.new_stream()?, Signals::new()?, random_id()?);
        let (table, released) = Default::default();
        let core = Arc::new(Core {
            id,
            device: device.clone(),
            config: config.clone(),
            stream,
            signals: signals.clone(),
            table,
            released,
        });
        let service = service::PoolService::new(core.clone());
        let server =
            Server::start(path.as_ref(), (device, config), (Role::Pool, id), signals, service)?;
        Ok(Self { core, _server: Arc::new(server) })
    }

    /// Allocates `len` bytes for work on the stream of `instance`. They hold zeros, or what an
    /// earlier buffer of this pool left there.
    ///
    /// At the limit, it waits for consumers to release earlier buffers, for at most the timeout. If
    /// the last consumer is lost and left tickets unopened, it fails with [`ErrorKind::PeerGone`]
    /// instead: [revoke](Self::revoke_unopened) them to go on.
    pub fn alloc(&self, instance: &Instance, len: usize) -> Result<Buffer> {
        check_same_device(&self.core.device, instance)?;
        let size =
            len.max(1).checked_next_multiple_of(ALIGNMENT).filter(|&it| it <= self.core.capacity());
        let (ptr, core) =
            (self.core.place(size.ok_or(ErrorKind::OutOfMemory)?)?, self.core.clone());
        let give_back = move |fence| {
            core.table().note_drop(ptr, fence);
            core.signals.waker.wake();
        };
        // SAFETY: all work on the block has finished, and it is not placed again before `give_back`.
        let buffer = unsafe { instance.wrap(ptr, len, give_back) };
        Ok(buffer.inspect_err(|_| self.core.table().release(ptr))?)
    }

    /// As [`alloc`](Self::alloc), but it waits on another thread. If the future is dropped, the buffer is too.
    #[cfg(feature = "async")]
    pub async fn alloc_async(&self, instance: &Instance, len: usize) -> Result<Buffer> {
        check_not_forked(&self.core.device)?;
        let (pool, instance) = (self.clone(), instance.clone());
        blocking::unblock(move || pool.alloc(&instance, len)).await
    }

    /// Makes a buffer of this pool read-only, so that tickets can be issued for it.
    ///
    /// It refuses any other buffer, and one that a graph keeps and so might write.
    pub fn share(&self, buffer: Buffer) -> Result<Shared, Refused<Buffer>> {
        match self.check_shareable(&buffer) {
            Ok(()) => Ok(Shared::new(self.core.clone(), buffer)),
            Err(error) => Err(error.returning(buffer)),
        }
    }

    /// Withdraws a ticket that nobody has opened, and says whether it was one.
    pub fn revoke(&self, ticket: &Ticket) -> bool {
        let mut once = Some(ticket);
        self.revoke_each(|tickets| tickets.take(once.take()?)) > 0
    }

    /// Withdraws all tickets that nobody has opened, and says how many those were.
    pub fn revoke_unopened(&self) -> usize {
        self.revoke_each(|tickets| tickets.take_expired(true))
    }

    /// Returns idle segments to the driver, and says how many bytes that was. It does not wait: the
    /// memory is free once consumers have unmapped them, which they do by themselves.
    pub fn trim(&self) -> Result<usize> {
        check_not_forked(&self.core.device)?;
        self.core.device.poll_deferred();
        let mut table = self.core.table();
        table.free_finished();
        let released = table.retire_idle();
        drop(table);
        self.core.signals.waker.wake();
        Ok(released)
    }

    /// The present figures. In a forked child they are all zero.
    pub fn stats(&self) -> PoolStats {
        check_not_forked(&self.core.device).map(|()| self.core.table().stats()).unwrap_or_default()
    }

    fn revoke_each(&self, mut next: impl FnMut(&mut Tickets) -> Option<IssuedTicket>) -> usize {
        let Ok(mut table) = check_not_forked(&self.core.device).map(|()| self.core.table()) else {
            return 0;
        };
        let revoked: Vec<_> = std::iter::from_fn(|| next(&mut table.tickets)).collect();
        revoked.iter().for_each(|issued| table.remove_ticket(issued.block, false));
        self.core.signals.waker.wake();
        revoked.len()
    }

    fn check_shareable(&self, buffer: &Buffer) -> Result<()> {
        check_not_forked(&self.core.device)?;
        let refusal = if buffer.stream().device() != &self.core.device
            || !self.core.table().has_block(buffer.ptr())
        {
            "the buffer is not of this pool: copy it into one that is"
        } else if buffer.is_kept_by_graph() {
            "a graph keeps the buffer, and might write it under its consumers"
        } else {
            return Ok(());
        };
        Err(ErrorKind::InvalidArgument(refusal).into())
    }
}

impl Core {
    fn table(&self) -> TableGuard<'_> {
        self.table.lock()
    }

    fn capacity(&self) -> usize {
        self.config.limit.min(self.device.total_memory())
    }

    /// Waits a while for `released`, or fails with `Timeout`.
    fn wait<'a>(&self, mut table: TableGuard<'a>, deadline: Deadline) -> Result<TableGuard<'a>> {
        // Nothing signals memory that other programs return to the device.
        let left = time_left(deadline)?.min(10 * RETRY_PAUSE);
        table.waiters += 1;
        let mut table = table.wait_timeout(&self.released, left);
        table.waiters -= 1;
        Ok(table)
    }

    fn place(&self, size: usize) -> Result<DevicePtr> {
        let (deadline, granule) =
            (Deadline::after(self.config.timeout), granule(&self.device, self.config.backing));
        let least = size.next_multiple_of(granule);
        let mut wanted =
            self.config.segment_size.min(self.capacity()).next_multiple_of(granule).max(least);
        let (mut table, mut has_polled) = (self.table(), false);
        loop {
            if let Some(ptr) = table.place(size) {
                return Ok(ptr);
            }
            let len =
                wanted.min(self.capacity().saturating_sub(table.reserved()) / granule * granule);
            if len >= least {
                let number = table.begin_growth(len);
                drop(table);
                let segment = self.create_segment(number, len, deadline);
                table = self.table();
                table.end_growth(len, segment.as_ref().ok().map(|segment| (number, segment)));
                self.released.notify_all();
                match segment {
                    Err(error) if error.kind() != &ErrorKind::OutOfMemory => return Err(error),
                    Err(_) if len == least => {
                        // Or two waiters would keep waking each other to ask a full device.
                        drop(table);
                        std::thread::sleep(RETRY_PAUSE);
                        table = self.table();
                        if let Some(ptr) = table.place(size) {
                            return Ok(ptr);
                        }
                    }
                    Err(_) => {
                        wanted = least;
                        continue;
                    }
                    Ok(_) => continue,
                }
            }
            if !std::mem::replace(&mut has_polled, true) {
                // A graph that was dropped in flight may keep buffers, whose drops take the lock.
                drop(table);
                self.device.poll_deferred();
                table = self.table();
            } else if table.retire_idle() > 0 {
                self.signals.waker.wake();
            } else if !table.expects_memory() {
                return Err(ErrorKind::OutOfMemory.into());
            } else if table.has_only_orphaned_tickets() {
                return Err(ErrorKind::PeerGone.into());
            } else {
                table = self.wait(table, deadline).or(Err(ErrorKind::OutOfMemory))?;
                has_polled = false;
            }
        }
    }

    fn create_segment(&self, number: u64, len: usize, deadline: Deadline) -> Result<Arc<Segment>> {
        let segment = Segment::create(&self.stream, len, self.config.backing)?;
        // Even with no time to wait, the zeroing gets a moment.
        let allowed = deadline.left().max(Duration::from_secs(1));
        poll_until(Deadline::after(allowed), || segment.is_zeroed())?;
        // An importer in this process then uses the same mapping.
        let name =
            Name::InPool { process: std::process::id() as i32, pool: self.id, segment: number };
        registry::find_or_add(name, &self.device, || Ok(segment))
    }
}

impl fmt::Debug for SharedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedPool").field(&self.core.device).field(&self.core.config).finish()
    }
}
