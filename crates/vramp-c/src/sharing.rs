//! Sharing blocks with other processes, where they are.

use std::ffi::c_int;
use std::sync::OnceLock;

use gpu_sys::{Device, DevicePtr};
use ipc_memory::{Config, PageImporter, PageServer};

use crate::status::{Result, Status};

/// Each process that has opened a block stays connected, twice.
const MAX_PEERS: usize = 4096;

/// One device's exports and imports.
pub(crate) struct Sharing {
    device: Device,
    server: OnceLock<PageServer>,
    importer: PageImporter,
}

impl Sharing {
    pub fn new(device: &Device) -> Self {
        let importer = PageImporter::new(device, Config::new());
        Self { device: device.clone(), server: OnceLock::new(), importer }
    }

    pub fn share(&self, ptr: DevicePtr, len: usize) -> Result<(Vec<u8>, usize)> {
        let server = match self.server.get() {
            Some(server) => server,
            None => {
                let server = PageServer::start(&self.device, Config::new().max_peers(MAX_PEERS))?;
                self.server.get_or_init(|| server)
            }
        };
        Ok(server.share(ptr, len)?)
    }

    /// The descriptors of the pages behind those bytes, and the size that each of them has.
    pub fn export(&self, ptr: DevicePtr, len: usize) -> Result<(Vec<c_int>, usize)> {
        let pages = self.device.pages_under(ptr, len)?;
        if pages.iter().any(|page| page.size != pages[0].size) {
            return Err(Status::Unsupported.because("the block lies in pages of several sizes"));
        }
        let too_many = || Status::Unsupported.because("the process has too many open files");
        let export = |id| self.device.keep_page_exported(id)?.ok_or_else(too_many);
        Ok((pages.iter().map(|page| export(page.id)).collect::<Result<_>>()?, pages[0].size))
    }

    pub fn has_served(&self) -> bool {
        self.server.get().is_some_and(PageServer::has_served)
    }

    /// Makes other processes unmap what they have closed, since a page is about to be released.
    pub fn recall(&self) {
        self.server.get().into_iter().for_each(PageServer::recall);
    }

    pub fn open(&self, handle: &[u8]) -> Result<DevicePtr> {
        use ipc_memory::ErrorKind::{NoService, PeerGone, StaleTicket};
        self.importer.open(handle).map_err(|error| match error.kind() {
            NoService(_) | PeerGone => {
                Status::Failed.because("the process that shared the memory has ended")
            }
            StaleTicket => Status::Failed.because(
                "the shared memory has been freed and released, or has slept since it was sent",
            ),
            _ => error.into(),
        })
    }

    /// Says whether it was open. In a forked child it always does.
    pub fn close(&self, ptr: DevicePtr) -> Result<bool> {
        Ok(self.importer.close(ptr)?)
    }
}
