//! Which pages are mapped where on a device, for other devices and processes that are to see them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Weak;

use crate::backend::{Backend, Handle, RawPage};
use crate::error::require;
use crate::kept_descriptor::KeptDescriptor;
use crate::{Device, DevicePtr, Error, ErrorKind, Result};

/// Every entry is live in the driver, since `cuMemUnmap` and `cuMemRelease` run under its lock.
#[derive(Default)]
pub(crate) struct Directory {
    /// The ordinals of the other devices that may use every mapping.
    peers: Vec<usize>,
    /// The length of each range of reserved addresses.
    reservations: BTreeMap<DevicePtr, usize>,
    mappings: BTreeMap<DevicePtr, (usize, Option<PageId>)>,
    exportable: BTreeMap<RawPage, PageId>,
    by_id: BTreeMap<PageId, (RawPage, Option<KeptDescriptor>)>,
    /// A process that imports its own page may be given the handle that it has already.
    imported: Vec<RawPage>,
    pages_made: u64,
    lenders: Vec<Weak<dyn PageLender>>,
}

/// Code that gives exportable pages to other processes.
pub trait PageLender: Send + Sync {
    /// Whether one of those processes may still have any of `pages` open. It may wait to find out.
    fn may_have_open(&self, pages: &[PageId]) -> bool;
}

/// Names an exportable page of one device. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(u64);

/// An exportable page, at one of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MappedPage {
    /// Which page it is.
    pub id: PageId,
    /// Its first address in this mapping.
    pub ptr: DevicePtr,
    /// Its size in bytes.
    pub size: usize,
}

impl From<PageId> for u64 {
    fn from(id: PageId) -> Self {
        id.0
    }
}

impl Directory {
    pub fn add_exportable(&mut self, page: RawPage) {
        self.pages_made += 1;
        self.exportable.insert(page, PageId(self.pages_made));
        self.by_id.insert(PageId(self.pages_made), (page, None));
    }

    pub fn add_reservation(&mut self, start: DevicePtr, len: usize) {
        self.reservations.insert(start, len);
    }

    pub fn add_imported(&mut self, page: RawPage) {
        self.imported.push(page);
    }

    /// Grants access to new mappings, and lists them.
    ///
    /// # Safety
    /// `pages`, each with its size, must be mapped side by side from `start` on.
    pub unsafe fn open_mappings(
        &mut self,
        (backend, ordinal): (&dyn Backend, usize),
        mut start: DevicePtr,
        pages: impl Iterator<Item = (RawPage, usize)> + Clone,
    ) -> Result<()> {
        let len = pages.clone().map(|(_, size)| size).sum();
        for &accessor in [ordinal].iter().chain(&self.peers) {
            // SAFETY: passed on to the caller.
            unsafe { backend.set_access(start, len, accessor) }?;
        }
        for (page, size) in pages {
            self.mappings.insert(start, (size, self.exportable.get(&page).copied()));
            start += size as u64;
        }
        Ok(())
    }

    pub fn forget(&mut self, handle: Handle) {
        match handle {
            Handle::Page(page) => match self.imported.iter().position(|&it| it == page) {
                Some(index) => _ = self.imported.swap_remove(index),
                None => drop(self.exportable.remove(&page).and_then(|it| self.by_id.remove(&it))),
            },
            Handle::Mapping { start, .. } => _ = self.mappings.remove(&start),
            Handle::Addresses { start, .. } => _ = self.reservations.remove(&start),
            _ => {}
        }
    }
}

impl Device {
    /// Whether the hardware lets work on this device use the memory of another.
    pub fn can_access_peer(&self, owner: &Device) -> Result<bool> {
        require(self.shares_driver_with(owner), "the devices differ in driver")?;
        self.backend()?.can_access_peer(owner.ordinal())
    }

    /// Lets work on `peer` use all memory that is mapped on this device, now and later. It fails with
    /// [`ErrorKind::NotSupported`] unless that [can access](Self::can_access_peer) this one.
    ///
    /// Plain memory is not affected. After an error, some of the mappings may be open to it.
    pub fn allow_peer(&self, peer: &Device) -> Result<()> {
        // Otherwise every later mapping would fail, as it is opened to that peer.
        if peer != self && !peer.can_access_peer(self)? {
            let (accessor, owner) = (peer.ordinal(), self.ordinal());
            let message = format!("device {accessor} has no peer access to device {owner}");
            return Err(Error::new(ErrorKind::NotSupported, message));
        }
        let (backend, mut directory) = (self.backend()?, self.directory());
        if peer != self && !directory.peers.contains(&peer.ordinal()) {
            for (&ptr, &(size, _)) in &directory.mappings {
                // SAFETY: the directory lists only live mappings.
                unsafe { backend.set_access(ptr, size, peer.ordinal()) }?;
            }
            directory.peers.push(peer.ordinal());
        }
        Ok(())
    }

    /// The [reserved addresses](Self::reserve_addresses) that `ptr` lies in, if any.
    pub fn reservation_around(&self, ptr: DevicePtr) -> Option<Range<DevicePtr>> {
        let directory = self.origin().is_usable().then(|| self.directory())?;
        let (&start, &len) = directory.reservations.range(..=ptr).next_back()?;
        Some(start..start + len as u64).filter(|range| range.contains(&ptr))
    }

    /// The [exportable](Self::create_exportable_page) pages behind `len` bytes at `ptr`, in order.
    pub fn pages_under(&self, ptr: DevicePtr, len: usize) -> Result<Vec<MappedPage>> {
        let (_admitted, directory) = (self.strict_backend()?, self.directory());
        let (mut pages, mut at) = (Vec::new(), ptr);
        while at < ptr.saturating_add(len as u64) {
            match directory.mappings.range(..=at).next_back() {
                Some((&ptr, &(size, Some(id)))) if at < ptr + size as u64 => {
                    pages.push(MappedPage { id, ptr, size });
                    at = ptr + size as u64;
                }
                _ => {
                    let message = "the memory is asleep, has spilled to the host, or does not lie in \
                                   exportable pages";
                    return Err(Error::new(ErrorKind::NotSupported, message));
                }
            }
        }
        Ok(pages)
    }

    /// As [`Page::export`](crate::Page::export). It is `None` once the page has been released.
    pub fn export_page(&self, id: PageId) -> Result<Option<OwnedFd>> {
        let (backend, directory) = (self.backend()?, self.directory());
        // SAFETY: the directory lists only live pages.
        directory.by_id.get(&id).map(|&(page, _)| unsafe { backend.export_page(page) }).transpose()
    }

    /// The number of an exported descriptor that stays open until the page is released, for a process
    /// that copies it with `pidfd_getfd`. No forked child keeps it.
    ///
    /// It is `None` once the page has been released, or if a quarter of the process's descriptors are in use.
    pub fn keep_page_exported(&self, id: PageId) -> Result<Option<RawFd>> {
        let (backend, mut directory) = (self.backend()?, self.directory());
        let Some((page, kept)) = directory.by_id.get_mut(&id) else { return Ok(None) };
        if kept.is_none() {
            // SAFETY: the directory lists only live pages.
            *kept = KeptDescriptor::new(unsafe { backend.export_page(*page) }?);
        }
        Ok(kept.as_ref().map(KeptDescriptor::number))
    }

    /// Makes [`is_open_elsewhere`](Self::is_open_elsewhere) ask `lender`, for as long as that lives.
    pub fn add_page_lender(&self, lender: Weak<dyn PageLender>) {
        let lenders = &mut self.directory().lenders;
        lenders.retain(|it| it.strong_count() > 0);
        lenders.push(lender);
    }

    /// Whether another process may have a page open that is mapped in one of `ranges`.
    pub fn is_open_elsewhere(&self, ranges: &[Range<DevicePtr>]) -> bool {
        let directory = self.directory();
        let mappings = ranges.iter().flat_map(|range| directory.mappings.range(range.clone()));
        let pages = Vec::from_iter(mappings.filter_map(|(_, &(_, id))| id));
        let lenders = Vec::from_iter(directory.lenders.iter().filter_map(Weak::upgrade));
        drop(directory);
        !pages.is_empty() && lenders.iter().any(|lender| lender.may_have_open(&pages))
    }

    /// Whether the page has not been released.
    pub fn has_page(&self, id: PageId) -> bool {
        self.origin().is_usable() && self.directory().by_id.contains_key(&id)
    }
}
