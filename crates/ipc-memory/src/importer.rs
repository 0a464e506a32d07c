//! Opening the tickets of a pool.

use std::fmt;
use std::path::Path;

use device_cache::{Buffer, Instance, Pod, TypedBuffer, View};
use gpu_sys::Device;

use crate::client::Client;
use crate::error::{check_same_device, require};
use crate::internals::INTERNALS;
use crate::registry::{self, Name};
use crate::segment::Segment;
use crate::wire::{Message, Role};
use crate::{Backing, Config, ErrorKind, Result, Ticket};

/// A consumer's connection to a [`SharedPool`](crate::SharedPool), in any process.
///
/// After its drop, the connection closes in good order once its buffers have gone too.
pub struct Importer {
    client: Client,
    segments_mapped: u64,
    accepts_legacy: bool,
}

/// A producer's buffer, to read. Other consumers may be reading it too.
///
/// Drop it as soon as the work on it is queued. The producer is told when that has finished. If the
/// producer dies, a buffer of pages keeps its contents.
#[derive(Debug)]
pub struct Imported(TypedBuffer<u8>);

impl Importer {
    /// Connects to the pool at `path`, whose buffers it will map for `device`.
    pub fn connect(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        Ok(Self {
            client: Client::connect(path.as_ref(), device, &config, Role::Pool)?,
            segments_mapped: 0,
            accepts_legacy: config.backing == Backing::Legacy,
        })
    }

    /// Waits until the producer's work on the buffer has finished, and makes it one of `instance`.
    ///
    /// That spends the ticket. After a timeout or a failure to map it, it can be opened again.
    pub fn open(&mut self, ticket: &Ticket, instance: &Instance) -> Result<Imported> {
        let (client, ticket) = (&mut self.client, *ticket);
        let device = &client.device().clone();
        check_same_device(device, instance)?;
        require(ticket.pool == client.service_id, ErrorKind::WrongService)?;
        let name = Name::InPool {
            process: client.service_process(),
            pool: ticket.pool,
            segment: ticket.segment,
        };
        let known = client.cached(ticket.segment).or_else(|| registry::find(name, device));
        let has_segment = known.is_some();
        let (grant, len, export) =
            client.request(|request| Message::Open { request, ticket, has_segment })?;

        let is_legacy = known.as_ref().map_or(export.0.is_some(), |segment| segment.is_legacy());
        let why = "the pool is of legacy memory, which the importer's `backing` must allow";
        require(!is_legacy || self.accepts_legacy, ErrorKind::InvalidArgument(why))?;
        let map = || registry::find_or_add(name, device, || Segment::import(device, len, export));
        let segment = known.map_or_else(map, Ok)?;
        self.segments_mapped += u64::from(!has_segment);
        grant.cache(ticket.segment, &segment);
        let ptr = segment
            .ptr_to(ticket.offset, ticket.len)
            .ok_or(ErrorKind::Malformed("longer than its memory"))?;
        // SAFETY: the producer's work has finished, it writes no more until the release, and
        // `Imported` lends the buffer only for reading.
        let buffer = unsafe { grant.lend(instance, segment, (ptr, ticket.size())) }?;
        INTERNALS.freeze(&buffer);
        Ok(Imported(buffer.into_typed().map_err(device_cache::Error::from)?))
    }

    /// Whether the producer is still there. Its end is noticed without any call.
    pub fn is_connected(&self) -> bool {
        self.client.check().is_ok()
    }

    /// How many segments it has had to map. In a steady state this stops rising.
    pub fn segments_mapped(&self) -> u64 {
        self.segments_mapped
    }

    /// As a drop, but waits for at most the timeout until its buffers have gone, their work has
    /// finished, and the peer has been told. A process that exits sooner counts as lost there.
    pub fn close(self) -> Result<()> {
        self.client.close()
    }

    /// Hangs up at once. Open buffers stay valid, and the producer never reuses what this could see.
    ///
    /// With [`Backing::Legacy`] this is a drop, or the producer would free what is still open here.
    pub fn abort(self) {
        if !self.accepts_legacy {
            self.client.hang_up();
        }
    }
}

impl Imported {
    /// Its bytes as plain data, for kernels, cuBLAS and copies on any stream. Graphs that read it may run side by side.
    pub fn view<T: Pod>(&self) -> Result<View<'_, T>> {
        Ok(self.0.as_view().cast()?)
    }

    /// As [`Buffer::record_use`], for work on another stream.
    pub fn record_use(&mut self, other: &Instance) -> Result<()> {
        Ok(INTERNALS.untyped_mut(&mut self.0).record_use(other)?)
    }
}

impl std::ops::Deref for Imported {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        INTERNALS.untyped(&self.0)
    }
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Importer(from process {})", self.client.service_process())
    }
}
