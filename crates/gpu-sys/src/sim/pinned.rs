//! Pinned host memory, and the driver's rules for it.
//!
//! The bytes are the host's real ones. A copy reads or writes them when it runs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Weak};

use super::Hazard;
use super::machine::Machine;
use super::memory::Outcome;
use super::order::{Access, Clock};
use crate::{ErrorKind, StreamId};

/// Where host addresses lie among the physical ones, for the detection of races.
const PHYSICAL_BASE: u64 = 1 << 63;

/// The pages behind a registration. They are gone once this is dropped.
struct Pages {
    addresses: Range<usize>,
    origin: Origin,
}

enum Origin {
    Allocated,
    /// With the address of a page that was locked. A new mapping at that address is not locked,
    /// which gives away that the registered one has gone.
    Registered(Option<usize>),
}

/// The host's side of a queued copy.
pub(super) struct HostSpan {
    pages: Weak<Pages>,
    addresses: Range<usize>,
}

#[derive(Default)]
pub(super) struct Pins {
    /// By first address, each with the last access of every stream.
    live: BTreeMap<usize, (Arc<Pages>, Clock)>,
    bytes: usize,
}

fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn is_locked(page: usize) -> bool {
    // SAFETY: with these flags the call changes nothing.
    let outcome = unsafe { libc::msync(page as _, 1, libc::MS_ASYNC | libc::MS_INVALIDATE) };
    outcome != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY)
}

/// Locks the first whole page, if there is one that nobody has locked and the limit allows it.
fn lock_one_page(addresses: &Range<usize>) -> Option<usize> {
    let page = addresses.start.next_multiple_of(page_size());
    // SAFETY: locking changes the contents of no memory.
    let lock = || unsafe { libc::mlock(page as _, 1) };
    let is_ours = page + page_size() <= addresses.end && !is_locked(page) && lock() == 0;
    (is_ours && is_locked(page)).then_some(page)
}

impl Pages {
    fn are_unmapped(&self) -> bool {
        matches!(self.origin, Origin::Registered(Some(page)) if !is_locked(page))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: an allocation's mapping is owned here, and unlocking changes no contents.
        unsafe {
            match self.origin {
                Origin::Allocated => libc::munmap(self.addresses.start as _, self.addresses.len()),
                Origin::Registered(page) => page.map_or(0, |page| libc::munlock(page as _, 1)),
            }
        };
    }
}

impl HostSpan {
    /// Stale memory reads as zeros: never as what is now at its addresses.
    pub fn read(&self) -> Arc<[u8]> {
        let len = self.addresses.len();
        let Some(start) = self.start() else { return vec![0; len].into() };
        // SAFETY: the pages are mapped, and whoever queued the copy keeps off them.
        unsafe { std::slice::from_raw_parts(start, len) }.into()
    }

    pub fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.addresses.len());
        if let Some(start) = self.start() {
            // SAFETY: as in `read`.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    fn start(&self) -> Option<*mut u8> {
        let is_there = !self.pages.upgrade()?.are_unmapped();
        is_there.then(|| with_exposed_provenance_mut(self.addresses.start))
    }
}

impl Pins {
    /// The live allocations and registrations.
    pub fn counts(&self) -> (usize, usize) {
        let is_allocated =
            |(pages, _): &&(Arc<Pages>, _)| matches!(pages.origin, Origin::Allocated);
        let allocated = self.live.values().filter(is_allocated).count();
        (allocated, self.live.len() - allocated)
    }

    /// Refuses a copy that begins in pinned memory and passes its end.
    pub fn check_span(&mut self, addresses: &Range<usize>) -> Outcome<()> {
        match self.overlapping(&(addresses.start..addresses.start + 1)) {
            Some((pages, _)) if pages.addresses.end < addresses.end => {
                Err(ErrorKind::InvalidArgument)
            }
            _ => Ok(()),
        }
    }

    fn overlapping(&mut self, addresses: &Range<usize>) -> Option<&mut (Arc<Pages>, Clock)> {
        let (_, last) = self.live.range_mut(..addresses.end).next_back()?;
        (last.0.addresses.end > addresses.start).then_some(last)
    }

    fn add(&mut self, pages: Pages) {
        self.bytes += pages.addresses.len();
        self.live.insert(pages.addresses.start, (Arc::new(pages), Clock::default()));
    }
}

impl Machine {
    pub fn alloc_pinned(&mut self, len: usize) -> Outcome<usize> {
        self.check_pinnable(len)?;
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping touches no other.
        let start = unsafe { libc::mmap(null_mut(), len, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(ErrorKind::OutOfMemory);
        }
        let start = start.expose_provenance();
        let pages = Pages { addresses: start..start + len, origin: Origin::Allocated };
        self.check_vacant(&pages.addresses)?;
        self.pins.add(pages);
        Ok(start)
    }

    pub fn register(&mut self, addresses: Range<usize>) -> Outcome<()> {
        self.check_vacant(&addresses)?;
        self.check_pinnable(addresses.len())?;
        self.pins.add(Pages { origin: Origin::Registered(lock_one_page(&addresses)), addresses });
        Ok(())
    }

    pub fn unpin(&mut self, start: usize) -> Option<()> {
        let (pages, accesses) = self.pins.live.remove(&start)?;
        self.pins.bytes -= pages.addresses.len();
        self.memory.returned.push(physical(&pages.addresses));
        self.report_if_stale(&pages);
        self.report_unmap_under(&accesses, start as u64);
        Some(())
    }

    /// Checks and records an access to host memory by the next piece of work on `stream`.
    pub fn access_host(
        &mut self,
        stream: u64,
        addresses: Range<usize>,
        access: Access,
    ) -> Outcome<HostSpan> {
        let ptr = addresses.start as u64;
        let found = self.pins.overlapping(&addresses).filter(|(pages, _)| {
            pages.addresses.start <= addresses.start && addresses.end <= pages.addresses.end
        });
        let Some((pages, accesses)) = found else {
            self.hazards.report(Hazard::BadAccess { ptr, stream: StreamId(stream) });
            return Err(ErrorKind::InvalidArgument);
        };
        accesses.include(self.queues.next_point(stream));
        let pages = pages.clone();
        self.report_if_stale(&pages);
        self.record_access(stream, ptr, &vec![physical(&addresses)], access);
        Ok(HostSpan { pages: Arc::downgrade(&pages), addresses })
    }

    fn check_pinnable(&self, len: usize) -> Outcome<()> {
        let fits = len <= self.config.pinnable - self.pins.bytes;
        if fits { Ok(()) } else { Err(ErrorKind::OutOfMemory) }
    }

    fn check_vacant(&mut self, addresses: &Range<usize>) -> Outcome<()> {
        let Some((pages, _)) = self.pins.overlapping(addresses).cloned() else { return Ok(()) };
        self.report_if_stale(&pages);
        Err(ErrorKind::AlreadyRegistered)
    }

    fn report_if_stale(&mut self, pages: &Pages) {
        if pages.are_unmapped() {
            self.hazards.report(Hazard::StaleRegistration { address: pages.addresses.start });
        }
    }
}

fn physical(addresses: &Range<usize>) -> Range<u64> {
    PHYSICAL_BASE + addresses.start as u64..PHYSICAL_BASE + addresses.end as u64
}
