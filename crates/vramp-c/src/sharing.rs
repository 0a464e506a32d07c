//! Sharing blocks with other processes, where they are.

use std::sync::{Arc, OnceLock, Weak};

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::{Device, DevicePtr};
use ipc_memory::{Config, MappedPages, PageServer};

use crate::status::{Result, Status};

/// One device's exports and imports.
#[derive(Default)]
pub(crate) struct Sharing {
    server: OnceLock<PageServer>,
    imports: Mutex<rank::Imports, Opened>,
}

/// What each handle is mapped as, and one entry in `openings` for each time that it is open.
#[derive(Default)]
struct Opened {
    by_handle: Vec<(Box<[u8]>, Weak<MappedPages>)>,
    openings: Vec<Arc<MappedPages>>,
}

impl Sharing {
    pub fn share(&self, device: &Device, ptr: DevicePtr, len: usize) -> Result<(Vec<u8>, usize)> {
        let server = match self.server.get() {
            Some(server) => server,
            None => {
                let server = PageServer::start(device, Config::new())?;
                self.server.get_or_init(|| server)
            }
        };
        Ok(server.share(ptr, len)?)
    }

    pub fn open(&self, device: &Device, handle: &[u8]) -> Result<DevicePtr> {
        let mut opened = self.imports.lock();
        opened.by_handle.retain(|(_, pages)| pages.strong_count() > 0);
        let known = opened.by_handle.iter().find(|(known, _)| **known == *handle);
        let pages = match known.and_then(|(_, pages)| pages.upgrade()) {
            Some(pages) => pages,
            None => {
                let pages = Arc::new(open(device, handle)?);
                opened.by_handle.push((handle.into(), Arc::downgrade(&pages)));
                pages
            }
        };
        opened.openings.push(pages.clone());
        Ok(pages.ptr())
    }

    /// Says whether it was open. In a forked child it always does.
    pub fn close(&self, device: &Device, ptr: DevicePtr) -> Result<bool> {
        if device.origin().is_forked() {
            return Ok(true);
        }
        let mut opened = self.imports.lock();
        let Some(index) = opened.openings.iter().position(|pages| pages.ptr() == ptr) else {
            return Ok(false);
        };
        let pages = opened.openings.swap_remove(index);
        drop(opened);
        // With no event to poll, the other process would not get its memory back before a trim here.
        if Arc::into_inner(pages).is_some()
            && device.expects_hidden_captures()
            && !device.poll_deferred()
        {
            device.synchronize_timeout(std::time::Duration::MAX)?;
        }
        Ok(true)
    }
}

fn open(device: &Device, handle: &[u8]) -> Result<MappedPages> {
    use ipc_memory::ErrorKind::{NoService, StaleTicket};
    MappedPages::open(device, handle, Config::new()).map_err(|error| match error.kind() {
        NoService(_) => Status::Failed.because("the process that shared the memory has ended"),
        StaleTicket => Status::Failed.because("the shared memory has been freed and released"),
        _ => error.into(),
    })
}
