//! Asking a peer for memory.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use device_cache::{Buffer, Instance};
use gpu_sys::Device;

use crate::client::Client;
use crate::error::check_same_device;
use crate::segment::Segment;
use crate::wire::{Message, Role};
use crate::{Config, ErrorKind, Result};

/// A lease on memory of an [`AllocationService`](crate::AllocationService).
///
/// After its drop, the connection closes in good order once its buffers have gone too.
pub struct AllocationClient(Client);

impl AllocationClient {
    /// Connects to the service at `path`, whose memory it will map for `device`.
    pub fn connect(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        Client::connect(path.as_ref(), device, &config, Role::Allocation).map(Self)
    }

    /// The [UUID](Device::uuid) of the device on which the service allocates.
    pub fn device_uuid(&self) -> [u8; 16] {
        self.0.service_device
    }

    /// Gets `len` zeroed bytes of the service's device, as a buffer of `instance`.
    ///
    /// Each takes whole pages, which no other process uses. They are unmapped and freed after the
    /// buffer's drop and its work, and stay valid until then even if the service ends.
    pub fn alloc(&mut self, instance: &Instance, len: usize) -> Result<Buffer> {
        check_same_device(self.0.device(), instance)?;
        if len == 0 {
            return Ok(instance.alloc(0)?);
        }
        match self.ask_for(instance, len) {
            // The request may have overtaken the release of a buffer that was just dropped.
            Err(error) if matches!(error.kind(), ErrorKind::Quota | ErrorKind::OutOfMemory) => {
                self.0.release_finished();
                self.ask_for(instance, len)
            }
            outcome => outcome,
        }
    }

    fn ask_for(&mut self, instance: &Instance, len: usize) -> Result<Buffer> {
        let device = &self.0.device().clone();
        let (grant, segment_len, export) =
            self.0.request(|request| Message::Allocate { request, len: len as u64 })?;
        let segment = Arc::new(Segment::import(device, segment_len, (None, export.1))?);
        let ptr =
            segment.ptr_to(0, len as u64).ok_or(ErrorKind::Malformed("longer than its memory"))?;
        // SAFETY: the service has finished zeroing it, and never touches it again.
        unsafe { grant.lend(instance, segment, (ptr, len)) }
    }

    /// Whether the service is still there. Its end is noticed without any call.
    pub fn is_connected(&self) -> bool {
        self.0.check().is_ok()
    }

    /// As a drop, but waits for at most the timeout until its buffers have gone, their work has
    /// finished, and the peer has been told. A process that exits sooner counts as lost there.
    pub fn close(self) -> Result<()> {
        self.0.close()
    }

    /// Hangs up at once, so that the service lets go of everything. Live buffers stay valid.
    pub fn abort(self) {
        self.0.hang_up();
    }
}

impl fmt::Debug for AllocationClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AllocationClient(of process {})", self.0.service_process())
    }
}
