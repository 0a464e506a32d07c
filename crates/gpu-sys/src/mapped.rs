//! Virtual memory: physical pages, address ranges, and mappings of one into the other.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::backend::{Backend, Handle, RawPage};
use crate::device::{Owned, Unused};
use crate::error::require;
use crate::{Device, DevicePtr, Error, ErrorKind, PageFeatures, Result};

/// Physical memory with no address. It returns to the driver once released and unmapped everywhere.
#[derive(Debug)]
pub struct Page {
    raw: RawPage,
    size: usize,
    owned: Owned,
}

/// Reserved addresses. They return to the driver after the last mapping in them.
#[derive(Debug)]
pub struct AddressRange {
    start: DevicePtr,
    size: usize,
    owned: Arc<Owned>,
}

/// A whole page at an address, readable and writable by its device and that one's [peers](Device::allow_peer).
///
/// Unmapping does not wait for queued work, so a drop leaves it to [`Device::synchronize`].
#[derive(Debug)]
pub struct Mapping {
    ptr: DevicePtr,
    size: usize,
    owned: Owned,
}

impl Device {
    /// Creates a page. `size` must be a positive multiple of the page granularity.
    pub fn create_page(&self, size: usize) -> Result<Page> {
        self.create_page_with(size, PageFeatures { fabric: false, ..self.page_features() })
    }

    /// As [`create_page`](Self::create_page), for a page that can be [exported](Page::export).
    pub fn create_exportable_page(&self, size: usize) -> Result<Page> {
        let features = self.page_features();
        let page = self.page_from(size, |backend| backend.create_page(size, true, features))?;
        self.directory().add_exportable(page.raw);
        Ok(page)
    }

    /// Creates a page in host memory, on the NUMA node nearest to the device. Work on the device can use
    /// it once it is mapped, at the speed of the bus. It cannot be exported.
    ///
    /// A driver without such pages fails with [`ErrorKind::NotSupported`] or [`ErrorKind::InvalidArgument`].
    pub fn create_host_page(&self, size: usize) -> Result<Page> {
        self.page_from(size, |backend| backend.create_host_page(size))
    }

    /// How many more bytes of such pages the host and the process's control groups have room for,
    /// beside the `held` bytes that the process has.
    /// Beyond that the kernel may kill the process, before the driver refuses. `None` if it is not known.
    pub fn available_host_memory(&self, held: u64) -> Result<Option<u64>> {
        Ok(self.backend()?.available_host_memory(held))
    }

    /// The page behind an [exported](Page::export) descriptor, which may be closed afterwards.
    ///
    /// The driver does not tell its size. If `size` is wrong, mapping the page fails.
    pub fn import_page(&self, descriptor: BorrowedFd<'_>, size: usize) -> Result<Page> {
        let page = self.page_from(size, |backend| backend.import_page(descriptor))?;
        self.directory().add_imported(page.raw);
        Ok(page)
    }

    /// Reserves addresses. `size` must be a positive multiple of the page granularity.
    pub fn reserve_addresses(&self, size: usize) -> Result<AddressRange> {
        self.reserve_near(0, size)
    }

    /// The same from `start` on, which must be a multiple of the granularity too. It is refused with
    /// [`ErrorKind::InvalidArgument`] if any of them is taken.
    pub fn reserve_addresses_at(&self, start: DevicePtr, size: usize) -> Result<AddressRange> {
        self.check_granular(start as usize)?;
        let range = self.reserve_near(start, size)?;
        require(range.start == start, "some of those addresses are taken").map(|()| range)
    }

    /// Maps and unmaps one page, to see whether mapped memory really works. Virtual GPUs may
    /// advertise it and then refuse. A device too full to try it counts as working.
    ///
    /// If a page that is marked for RDMA works, all later ones are marked. WSL 2 makes such a page,
    /// and then refuses access to it.
    pub fn probe_mapping(&self) -> Result<()> {
        let marked = PageFeatures { rdma: true, fabric: false };
        if self.advertised_page_features().rdma && self.try_mapping(marked).is_ok() {
            self.enable_page_feature(|it| it.rdma = true);
            return Ok(());
        }
        self.try_mapping(PageFeatures::default())
    }

    /// Whether it makes exportable pages, which WSL does not. A device too full to try counts as able.
    ///
    /// If it also makes one for fabric handles, which needs NVIDIA's IMEX service, all later ones are such.
    pub fn can_export_pages(&self) -> bool {
        let create = |fabric| {
            let (size, features) =
                (self.granularity()?, PageFeatures { fabric, ..self.page_features() });
            self.page_from(size, |backend| backend.create_page(size, true, features))
        };
        if self.advertised_page_features().fabric && create(true).is_ok() {
            self.enable_page_feature(|it| it.fabric = true);
            return true;
        }
        create(false).err().is_none_or(|error| error.kind() == ErrorKind::OutOfMemory)
    }

    fn try_mapping(&self, features: PageFeatures) -> Result<()> {
        let size = self.granularity()?;
        let range = self.reserve_addresses(size)?;
        match self.create_page_with(size, features) {
            Ok(page) => {
                self.defer(Unused(range.map(range.start, &page)?.owned));
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn reserve_near(&self, wish: DevicePtr, size: usize) -> Result<AddressRange> {
        self.check_granular(size)?;
        let start = self.backend()?.reserve_addresses(size, wish)?;
        self.directory().add_reservation(start, size);
        let owned = Owned::new(self, Handle::Addresses { start, len: size }, None);
        Ok(AddressRange { start, size, owned: Arc::new(owned) })
    }

    fn create_page_with(&self, size: usize, features: PageFeatures) -> Result<Page> {
        self.page_from(size, |backend| backend.create_page(size, false, features))
    }

    fn page_from(
        &self,
        size: usize,
        get: impl FnOnce(&dyn Backend) -> Result<RawPage>,
    ) -> Result<Page> {
        self.check_granular(size)?;
        let raw = get(&*self.backend()?)?;
        Ok(Page { raw, size, owned: Owned::new(self, Handle::Page(raw), None) })
    }

    fn granularity(&self) -> Result<usize> {
        self.page_granularity().ok_or_else(|| {
            Error::new(ErrorKind::NotSupported, "the device has no virtual memory management")
        })
    }

    fn check_granular(&self, size: usize) -> Result<()> {
        require(
            size.is_multiple_of(self.granularity()?) && size > 0,
            "the size is not a positive multiple of the page granularity",
        )
    }
}

impl Page {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A descriptor by which any process can import it. No program that this one starts inherits it.
    ///
    /// The memory returns to the driver only after every copy of the descriptor is closed.
    pub fn export(&self) -> Result<OwnedFd> {
        require(self.owned.is_live(), "the page was released")?;
        // SAFETY: the page is live.
        unsafe { self.owned.device().backend()?.export_page(self.raw) }
    }

    /// Releases it now, as a drop would, but reports a failure and can then be tried again.
    /// Mappings of it stay valid.
    pub fn release(&mut self) -> Result<()> {
        self.owned.release()
    }
}

impl AddressRange {
    /// Its first address.
    pub fn start(&self) -> DevicePtr {
        self.start
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Maps `page` at `ptr`, where nothing may be mapped yet. A page can have several mappings.
    pub fn map(&self, ptr: DevicePtr, page: &Page) -> Result<Mapping> {
        self.map_adjacent(ptr, &[page]).map(|mut mappings| mappings.remove(0))
    }

    /// Maps all of `pages` side by side from `ptr` on, or none. One `cuMemSetAccess` covers them all.
    pub fn map_adjacent(&self, ptr: DevicePtr, pages: &[&Page]) -> Result<Vec<Mapping>> {
        let device = self.owned.device();
        require(!pages.is_empty(), "there is no page to map")?;
        for page in pages {
            require(page.owned.is_live(), "the page was released")?;
            require(page.owned.device() == device, "the page and the range differ in device")?;
        }
        let offset = ptr.checked_sub(self.start).and_then(|offset| usize::try_from(offset).ok());
        let end = offset.and_then(|it| pages.iter().try_fold(it, |at, it| at.checked_add(it.size)));
        require(end.is_some_and(|end| end <= self.size), "the mapping does not lie in the range")?;
        require(ptr.is_multiple_of(device.granularity()? as u64), "the address is not aligned")?;

        let mut mappings = Vec::with_capacity(pages.len());
        let outcome = device.backend().and_then(|backend| {
            let mut start = ptr;
            for &&Page { raw, size, .. } in pages {
                // SAFETY: the page is live and of this device, and the addresses lie in this range.
                unsafe { backend.map(start, size, raw) }?;
                let handle = Handle::Mapping { start, len: size };
                let owned = Owned::new(device, handle, Some(self.owned.clone()));
                mappings.push(Mapping { ptr: start, size, owned });
                start += size as u64;
            }
            let pages = pages.iter().map(|page| (page.raw, page.size));
            // SAFETY: they were just mapped there.
            unsafe { device.directory().open_mappings((&*backend, device.ordinal()), ptr, pages) }
        });
        if outcome.is_err() {
            mappings.drain(..).for_each(|mapping| device.defer(Unused(mapping.owned)));
        }
        outcome.map(|()| mappings)
    }
}

impl Mapping {
    /// Its first address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Unmaps it now, without waiting: whoever queued work on it must have seen that finish.
    /// It can be tried again after a failure, and does nothing after a success.
    pub fn unmap(&mut self) -> Result<()> {
        self.owned.release()
    }
}
