//! Fetching another process's pages, and mapping them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;

use gpu_sys::sync::{Deadline, SyncPoint};
use gpu_sys::{Device, DevicePtr, Page, UntilSynchronized};

use super::handle::{Handle, socket_of};
use crate::client::greet;
use crate::pacing::drop_when;
use crate::segment::Unmapping;
use crate::wire::{Channel, Message, Role};
use crate::{Config, ErrorKind, Result};

/// Another process's pages, side by side. They stay valid even if that process ends.
///
/// A drop unmaps them once the work that the device has been given by then has finished. Before
/// CUDA 12.5 that takes a [`Device::synchronize`].
pub struct MappedPages {
    device: Device,
    ptr: DevicePtr,
    size: usize,
    mappings: ManuallyDrop<Vec<Unmapping>>,
    /// Set while no work can be using them, so that a drop need not wait.
    pub(super) is_unused: bool,
}

/// The pages of one server that have been imported, and the connection that they came by.
#[derive(Default)]
pub(super) struct Fetched {
    channel: Option<Channel>,
    pub pages: HashMap<u64, Page>,
    /// Whether its owner answers recalls, and so tells the server which pages it has open.
    tells: bool,
}

impl MappedPages {
    /// Maps the pages of a handle from [`PageServer::share`](crate::PageServer::share) for `device`.
    ///
    /// Their owner does not learn of the drop, and so counts them as open until it releases them.
    pub fn open(device: &Device, handle: &[u8], config: Config) -> Result<Self> {
        Fetched::default().map((device, &config), &Handle::decode(handle)?)
    }

    /// The first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The bytes of all its pages.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Fetched {
    pub fn for_keeper() -> Self {
        Self { tells: true, ..Self::default() }
    }

    /// Maps the handle's pages, after fetching those that it lacks.
    pub fn map(
        &mut self,
        (device, config): (&Device, &Config),
        handle: &Handle,
    ) -> Result<MappedPages> {
        for &(id, size) in &handle.pages {
            if let Entry::Vacant(entry) = self.pages.entry(id) {
                // After a failure an answer may be on its way, so the connection is not kept.
                let connect =
                    || greet(&socket_of(handle.server), device, config, Role::Pages).map(|it| it.0);
                let channel = self.channel.take().map_or_else(connect, Ok)?;
                channel.send(Message::Fetch { request: 1, page: id, tells: self.tells }, None);
                let descriptor = match channel.receive_by(Deadline::after(config.timeout))? {
                    (Message::Granted { .. }, descriptor) => {
                        descriptor.ok_or(ErrorKind::Malformed("without its descriptor"))?
                    }
                    (other, _) => return Err(other.out_of_place()),
                };
                self.channel = Some(channel);
                entry.insert(device.import_page(descriptor.as_fd(), size)?);
            }
        }
        let pages = Vec::from_iter(handle.pages.iter().map(|(id, _)| &self.pages[id]));
        let addresses = device.reserve_addresses(pages.iter().map(|page| page.size()).sum())?;
        let (ptr, size) = (addresses.start(), addresses.size());
        let mappings = addresses.map_adjacent(ptr, &pages)?.into_iter().map(Unmapping).collect();
        Ok(MappedPages {
            device: device.clone(),
            ptr,
            size,
            mappings: ManuallyDrop::new(mappings),
            is_unused: false,
        })
    }
}

impl Drop for MappedPages {
    fn drop(&mut self) {
        if !self.device.origin().is_usable() {
            return;
        }
        // SAFETY: they are not used again.
        let mappings = unsafe { ManuallyDrop::take(&mut self.mappings) };
        if self.is_unused {
            drop(mappings);
        } else if self.device.has_device_events() {
            drop_when(mappings, vec![SyncPoint::end_of_device(&self.device)]);
        } else {
            self.device.defer(UntilSynchronized(mappings));
        }
    }
}

impl fmt::Debug for MappedPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedPages({} at {:#x})", self.mappings.len(), self.ptr)
    }
}
