//! Sharing blocks with other processes, where they are.

use std::sync::{Arc, Mutex, Weak};

use gpu_sys::DevicePtr;
use ipc_memory::{Config, MappedPages, PageServer};

use crate::memory::Memory;
use crate::status::Result;
use crate::{Status, lock};

/// What each handle is mapped as, and one entry in `openings` for each time that it is open.
#[derive(Default)]
pub(crate) struct Imports(Mutex<Opened>);

#[derive(Default)]
struct Opened {
    by_handle: Vec<(Box<[u8]>, Weak<MappedPages>)>,
    openings: Vec<Arc<MappedPages>>,
}

impl Memory {
    pub fn share(&self, ptr: DevicePtr, len: usize) -> Result<(Vec<u8>, usize)> {
        let server = match self.page_server.get() {
            Some(server) => server,
            None => {
                let server = PageServer::start(self.device(), Config::new())?;
                self.page_server.get_or_init(|| server)
            }
        };
        Ok(server.share(ptr, len)?)
    }

    pub fn open_shared(&self, handle: &[u8]) -> Result<DevicePtr> {
        let mut opened = lock(&self.imports.0);
        opened.by_handle.retain(|(_, pages)| pages.strong_count() > 0);
        let known = opened.by_handle.iter().find(|(known, _)| **known == *handle);
        let pages = match known.and_then(|(_, pages)| pages.upgrade()) {
            Some(pages) => pages,
            None => {
                let pages = Arc::new(open(self, handle)?);
                opened.by_handle.push((handle.into(), Arc::downgrade(&pages)));
                pages
            }
        };
        opened.openings.push(pages.clone());
        Ok(pages.ptr())
    }

    /// Says whether it was open. In a forked child it always does.
    pub fn close_shared(&self, ptr: DevicePtr) -> Result<bool> {
        if self.is_forked() {
            return Ok(true);
        }
        let mut opened = lock(&self.imports.0);
        let Some(index) = opened.openings.iter().position(|pages| pages.ptr() == ptr) else {
            return Ok(false);
        };
        let pages = opened.openings.swap_remove(index);
        drop(opened);
        // With no event to poll, the other process would not get its memory back before a trim here.
        if Arc::into_inner(pages).is_some() && self.device().expects_hidden_captures() {
            self.release_deferred()?;
        }
        Ok(true)
    }
}

fn open(memory: &Memory, handle: &[u8]) -> Result<MappedPages> {
    use ipc_memory::ErrorKind::{NoService, StaleTicket};
    MappedPages::open(memory.device(), handle, Config::new()).map_err(|error| match error.kind() {
        NoService(_) => Status::Failed.because("the process that shared the memory has ended"),
        StaleTicket => Status::Failed.because("the shared memory has been freed and released"),
        _ => error.into(),
    })
}
