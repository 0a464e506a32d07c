//! Keeping other processes' pages mapped from one use to the next.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Deadline;
use gpu_sys::{Device, DevicePtr, PlainMemory};

use super::handle::{Handle, socket_of};
use super::mapped::{Fetched, MappedPages};
use crate::client::greet;
use crate::error::check_not_forked;
use crate::pacing::spawn;
use crate::wire::{Channel, Message, Role};
use crate::{Config, Result};

/// With more mappings than this, those that are closed are given up.
const MAX_MAPPED: usize = 4096;

/// Opens handles from [`PageServer::share`](crate::PageServer::share), and keeps their pages mapped
/// after the last close, so that a handle which comes again costs no driver call.
///
/// Those pages are the other process's, which reuses them as it likes. A thread unmaps them when that
/// process [recalls](crate::PageServer::recall) them or ends.
pub struct PageImporter {
    device: Device,
    config: Config,
    state: Arc<Mutex<rank::Imports, State>>,
}

#[derive(Default)]
struct State {
    servers: HashMap<u64, Server>,
    by_handle: HashMap<Box<[u8]>, DevicePtr>,
    mapped: HashMap<DevicePtr, Mapped>,
    /// Counts the closes.
    closes: u64,
    /// A close may wait for the device by allocating and freeing one byte. The driver cuts that byte from
    /// a page, which this one keeps from being made and released each time: 5 µs a wait instead of 95.
    page_for_waits: Option<PlainMemory>,
}

struct Server {
    fetched: Fetched,
    /// The connection on which recalls come.
    recalls: Arc<Channel>,
}

struct Mapped {
    pages: MappedPages,
    handle: Box<[u8]>,
    server: u64,
    openings: usize,
    /// The number of its last close, while that waits for the device.
    closing: Option<u64>,
    is_recalled: bool,
}

impl PageImporter {
    /// An importer for `device`. It connects to a server at the first handle of that one.
    pub fn new(device: &Device, config: Config) -> Self {
        Self { device: device.clone(), config, state: Arc::default() }
    }

    /// Gives the first address of the handle's pages. A handle that is open gives the same address, and
    /// needs a close of its own.
    pub fn open(&self, handle: &[u8]) -> Result<DevicePtr> {
        check_not_forked(&self.device)?;
        let state = &mut *self.state.lock();
        if let Some(mapped) = state.by_handle.get(handle).and_then(|it| state.mapped.get_mut(it)) {
            mapped.openings += 1;
            (mapped.closing, mapped.pages.is_unused) = (None, false);
            return Ok(mapped.pages.ptr());
        }
        if state.mapped.len() >= MAX_MAPPED {
            state.unmap_closed(|_| true);
        }
        let decoded @ Handle { server, .. } = Handle::decode(handle)?;
        let known = match state.servers.entry(server) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.connect(server)?),
        };
        let pages = known.fetched.map((&self.device, &self.config), &decoded)?;
        if state.page_for_waits.is_none() && !self.device.has_device_events() {
            state.page_for_waits = self.device.alloc(1).ok();
        }
        let (ptr, handle) = (pages.ptr(), Box::<[u8]>::from(handle));
        state.by_handle.insert(handle.clone(), ptr);
        state.mapped.insert(
            ptr,
            Mapped { pages, handle, server, openings: 1, closing: None, is_recalled: false },
        );
        Ok(ptr)
    }

    /// Closes one opening, and says whether there was one at `ptr`. In a forked child it always does.
    ///
    /// Without [device events](Device::has_device_events), the last close of a handle waits for the work
    /// that the device has been given, since a recall could not tell when that has finished.
    pub fn close(&self, ptr: DevicePtr) -> Result<bool> {
        if self.device.origin().is_forked() {
            return Ok(true);
        }
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let Some(mapped) = state.mapped.get_mut(&ptr).filter(|it| it.openings > 0) else {
            return Ok(false);
        };
        mapped.openings -= 1;
        if mapped.openings > 0 {
            return Ok(true);
        }
        state.closes += 1;
        mapped.closing = Some(state.closes);
        let this_close = mapped.closing;
        drop(guard);
        let waited = match self.device.has_device_events() {
            true => Ok(false),
            false => self.device.synchronize_timeout(Duration::MAX),
        };
        let mut state = self.state.lock();
        // Another thread may have opened it again.
        if let Some(mapped) = state.mapped.get_mut(&ptr).filter(|it| it.closing == this_close) {
            (mapped.closing, mapped.pages.is_unused) = (None, waited == Ok(true));
            if mapped.is_recalled {
                state.unmap(ptr);
            }
        }
        Ok(waited.map(|_| true)?)
    }

    fn connect(&self, server: u64) -> Result<Server> {
        let (channel, ..) = greet(&socket_of(server), &self.device, &self.config, Role::Pages)?;
        channel.send(Message::Keep, None);
        match channel.receive_by(Deadline::after(self.config.timeout))?.0 {
            Message::Keep => {}
            other => return Err(other.out_of_place()),
        }
        let (recalls, state) = (Arc::new(channel), Arc::downgrade(&self.state));
        let channel = recalls.clone();
        spawn("vramp-recall", move || answer_recalls(&channel, server, &state))?;
        Ok(Server { fetched: Fetched::for_keeper(), recalls })
    }
}

/// Runs until the server or the importer has gone.
fn answer_recalls(channel: &Channel, server: u64, state: &Weak<Mutex<rank::Imports, State>>) {
    loop {
        let message = channel.receive_by(Deadline::after(Duration::MAX)).map(|it| it.0);
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        state.give_back(server);
        let Ok(recall @ Message::Recall { .. }) = message else {
            return drop(state.servers.remove(&server));
        };
        let open = state.mapped.values().filter(|it| it.server == server);
        let handles = open.filter_map(|it| Handle::decode(&it.handle).ok());
        for page in BTreeSet::from_iter(handles.flat_map(|it| it.pages).map(|(id, _)| id)) {
            channel.send(Message::StillOpen { page }, None);
        }
        channel.send(recall, None);
    }
}

impl State {
    fn give_back(&mut self, server: u64) {
        self.servers.entry(server).and_modify(|it| it.fetched.pages.clear());
        self.mapped.values_mut().for_each(|it| it.is_recalled |= it.server == server);
        self.unmap_closed(|it| it.is_recalled);
    }

    fn unmap_closed(&mut self, chosen: impl Fn(&Mapped) -> bool) {
        let closed = self
            .mapped
            .iter()
            .filter(|(_, it)| it.openings == 0 && it.closing.is_none() && chosen(it));
        Vec::from_iter(closed.map(|(&ptr, _)| ptr)).into_iter().for_each(|ptr| self.unmap(ptr));
    }

    fn unmap(&mut self, ptr: DevicePtr) {
        if let Some(mapped) = self.mapped.remove(&ptr) {
            self.by_handle.remove(&mapped.handle);
        }
        self.page_for_waits.take_if(|_| self.mapped.is_empty());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.recalls.hang_up();
    }
}

impl Drop for PageImporter {
    fn drop(&mut self) {
        // A thread that the child lacks may have been changing it at the fork.
        if self.device.origin().is_forked() {
            std::mem::forget(self.state.clone());
        }
    }
}

impl fmt::Debug for PageImporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PageImporter({:?})", self.device)
    }
}
