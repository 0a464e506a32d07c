//! Physical memory, the address space, and the driver's rules for both.

use std::collections::BTreeMap;
use std::ops::Range;

use super::addresses::Addresses;
use super::contents::Pieces;
use super::handles::Handles;
use super::order::{Clock, Point};
use crate::{DevicePtr, ErrorKind, PageFeatures, Resources};

pub(super) const GRANULARITY: u64 = 2 << 20;
const PLAIN_ALIGNMENT: u64 = 512;

pub(super) type Outcome<T> = Result<T, ErrorKind>;

/// One physical allocation. Physical addresses are never reused.
struct Physical {
    owner: Owner,
    len: u64,
    /// Its handles, its mappings, and its file if it is shared.
    holders: usize,
    features: PageFeatures,
}

/// Whose memory a physical allocation takes up.
#[derive(Clone, Copy)]
enum Owner {
    Device(usize),
    Host,
    OtherMachine,
}

/// Virtual addresses with memory behind them.
struct Window {
    len: u64,
    physical: u64,
    plain: bool,
    /// The devices that may use it.
    accessors: Vec<usize>,
    accesses: Clock,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    now: u64,
    peak: u64,
}

pub(super) struct Memory {
    capacity: u64,
    usage: Vec<Usage>,
    pub host_page_bytes: u64,
    physical: BTreeMap<u64, Physical>,
    next_physical: u64,
    pages: Handles<u64>,
    addresses: Addresses,
    reservations: BTreeMap<DevicePtr, u64>,
    windows: BTreeMap<DevicePtr, Window>,
    /// Physical ranges that have gone, for the machine to forget their contents and history.
    pub returned: Vec<Range<u64>>,
}

fn require(holds: bool) -> Outcome<()> {
    if holds { Ok(()) } else { Err(ErrorKind::InvalidArgument) }
}

impl Memory {
    pub fn new(devices: usize, capacity: usize) -> Self {
        Self {
            capacity: capacity as u64,
            usage: vec![Usage::default(); devices],
            host_page_bytes: 0,
            physical: BTreeMap::new(),
            next_physical: 0,
            pages: Handles::new(),
            addresses: Addresses::new(),
            reservations: BTreeMap::new(),
            windows: BTreeMap::new(),
            returned: Vec::new(),
        }
    }

    pub fn free_bytes(&self, device: usize) -> usize {
        (self.capacity - self.usage[device].now) as usize
    }

    pub fn peak(&self, device: usize) -> usize {
        self.usage.get(device).map_or(0, |usage| usage.peak as usize)
    }

    pub fn ledger(&self) -> Resources {
        let plain_allocations = self.windows.values().filter(|window| window.plain).count();
        Resources {
            plain_allocations,
            address_ranges: self.reservations.len(),
            pages: self.physical.len() - plain_allocations,
            mappings: self.windows.len() - plain_allocations,
            ..Resources::default()
        }
    }

    pub fn alloc(&mut self, device: usize, len: u64) -> Outcome<DevicePtr> {
        let padded = len.checked_next_multiple_of(PLAIN_ALIGNMENT).ok_or(ErrorKind::OutOfMemory)?;
        let start = self.find_addresses(padded, PLAIN_ALIGNMENT)?;
        let physical = self.add_physical(device, padded)?;
        self.addresses.take(start..start + padded);
        let accesses = Clock::default();
        self.windows.insert(
            start,
            Window { len, physical, plain: true, accessors: vec![device], accesses },
        );
        Ok(start)
    }

    /// Shows another machine's plain memory at new addresses.
    pub fn add_plain_window(&mut self, device: usize, physical: u64) -> Outcome<DevicePtr> {
        let len = self.len_of(physical);
        let start = self.find_addresses(len, PLAIN_ALIGNMENT)?;
        self.hold(physical);
        self.addresses.take(start..start + len);
        let (accessors, accesses) = (vec![device], Clock::default());
        self.windows.insert(start, Window { len, physical, plain: true, accessors, accesses });
        Ok(start)
    }

    pub fn physical_of_plain(&self, start: DevicePtr) -> Option<u64> {
        self.windows.get(&start).filter(|window| window.plain).map(|window| window.physical)
    }

    pub fn physical_of_page(&self, page: u64) -> Option<u64> {
        self.pages.live.get(&page).copied()
    }

    pub fn add_page_handle(&mut self, physical: u64) -> u64 {
        self.hold(physical);
        self.pages.insert(physical)
    }

    pub fn len_of(&self, physical: u64) -> u64 {
        self.physical[&physical].len
    }

    pub fn holders(&self, physical: u64) -> usize {
        self.physical[&physical].holders
    }

    pub fn hold(&mut self, physical: u64) {
        self.physical.entry(physical).and_modify(|it| it.holders += 1);
    }

    /// Memory with one holder, which counts against no device here.
    pub fn add_imported(&mut self, len: u64) -> u64 {
        let start = self.next_physical;
        self.next_physical += len;
        self.physical.insert(
            start,
            Physical {
                owner: Owner::OtherMachine,
                len,
                holders: 1,
                features: PageFeatures::default(),
            },
        );
        start
    }

    pub fn free(&mut self, start: DevicePtr) -> Outcome<()> {
        let len = self.remove_window(start, true)?.len;
        self.addresses.give_back(start..start + len.next_multiple_of(PLAIN_ALIGNMENT));
        Ok(())
    }

    pub fn reserve(&mut self, len: u64, wish: DevicePtr) -> Outcome<DevicePtr> {
        let is_free = self.addresses.is_free(wish..wish.saturating_add(len));
        let start = if is_free { wish } else { self.find_addresses(len, GRANULARITY)? };
        self.addresses.take(start..start + len);
        self.reservations.insert(start, len);
        Ok(start)
    }

    pub fn unreserve(&mut self, start: DevicePtr, len: u64) -> Outcome<()> {
        require(self.reservations.get(&start) == Some(&len) && self.is_vacant(start, len))?;
        self.reservations.remove(&start);
        self.addresses.give_back(start..start + len);
        Ok(())
    }

    /// The features of each page that is mapped in `range`, wholly or in part.
    pub fn features_within(&self, range: Range<u64>) -> impl Iterator<Item = PageFeatures> {
        let last_first = self.windows.range(..range.end).rev();
        let windows = last_first.take_while(move |&(start, it)| start + it.len > range.start);
        windows.filter(|(_, it)| !it.plain).map(|(_, it)| self.physical[&it.physical].features)
    }

    pub fn create_page(&mut self, device: usize, len: u64, with: PageFeatures) -> Outcome<u64> {
        let physical = self.add_physical(device, len)?;
        self.physical.entry(physical).and_modify(|it| it.features = with);
        Ok(self.pages.insert(physical))
    }

    pub fn create_host_page(&mut self, len: u64, capacity: u64) -> Outcome<u64> {
        if len > capacity - self.host_page_bytes {
            return Err(ErrorKind::OutOfMemory);
        }
        self.host_page_bytes += len;
        let physical = self.add_imported(len);
        self.physical.entry(physical).and_modify(|it| it.owner = Owner::Host);
        Ok(self.pages.insert(physical))
    }

    pub fn release_page(&mut self, page: u64) -> Outcome<()> {
        let physical = self.pages.remove(page).ok_or(ErrorKind::InvalidArgument)?;
        self.let_go(physical);
        Ok(())
    }

    pub fn map(&mut self, start: DevicePtr, len: u64, page: u64) -> Outcome<()> {
        require(self.is_vacant(start, len))?;
        let physical = *self.pages.live.get(&page).ok_or(ErrorKind::InvalidArgument)?;
        require(len == self.len_of(physical))?;
        self.hold(physical);
        let accesses = Clock::default();
        self.windows
            .insert(start, Window { len, physical, plain: false, accessors: Vec::new(), accesses });
        Ok(())
    }

    pub fn set_access(&mut self, device: usize, range: Range<DevicePtr>) -> Outcome<()> {
        let mut windows = self.windows.range(range.clone());
        let end =
            windows.try_fold(range.start, |at, (&start, it)| (at == start).then(|| at + it.len));
        require(end == Some(range.end))?;
        self.windows.range_mut(range).for_each(|(_, window)| window.accessors.push(device));
        Ok(())
    }

    /// Returns the last access that each stream made through the mapping.
    pub fn unmap(&mut self, start: DevicePtr, len: u64) -> Outcome<Clock> {
        require(self.windows.get(&start).is_some_and(|window| window.len == len))?;
        Ok(self.remove_window(start, false)?.accesses)
    }

    /// The physical pieces behind a range that `device` accesses, or its first bad address.
    pub fn resolve(
        &mut self,
        device: usize,
        range: Range<DevicePtr>,
        now: Point,
    ) -> Result<Pieces, DevicePtr> {
        let (mut pieces, mut at) = (Pieces::new(), range.start);
        while at < range.end {
            let (&start, window) = self.windows.range_mut(..=at).next_back().ok_or(at)?;
            let end = range.end.min(start + window.len);
            if end <= at || !window.accessors.contains(&device) {
                return Err(at);
            }
            if window.plain && (at..end) != range {
                return Err(if at == range.start { end } else { at });
            }
            window.accesses.include(now);
            let piece = window.physical + (at - start)..window.physical + (end - start);
            match pieces.last_mut() {
                Some(last) if last.end == piece.start => last.end = piece.end,
                _ => pieces.push(piece),
            }
            at = end;
        }
        Ok(pieces)
    }

    fn is_vacant(&self, start: DevicePtr, len: u64) -> bool {
        let last = self.windows.range(..start + len).next_back();
        last.is_none_or(|(&other, window)| other + window.len <= start)
    }

    fn find_addresses(&self, len: u64, align: u64) -> Outcome<DevicePtr> {
        self.addresses.find(len, align).ok_or(ErrorKind::OutOfMemory)
    }

    fn add_physical(&mut self, device: usize, len: u64) -> Outcome<u64> {
        let usage = &mut self.usage[device];
        if len > self.capacity - usage.now {
            return Err(ErrorKind::OutOfMemory);
        }
        usage.now += len;
        usage.peak = usage.peak.max(usage.now);
        let start = self.add_imported(len);
        self.physical.entry(start).and_modify(|it| it.owner = Owner::Device(device));
        Ok(start)
    }

    fn remove_window(&mut self, start: DevicePtr, plain: bool) -> Outcome<Window> {
        require(self.windows.get(&start).is_some_and(|window| window.plain == plain))?;
        let window = self.windows.remove(&start).ok_or(ErrorKind::InvalidArgument)?;
        self.let_go(window.physical);
        Ok(window)
    }

    pub fn let_go(&mut self, start: u64) {
        let physical = self.physical.get_mut(&start).expect("a holder keeps its memory");
        physical.holders -= 1;
        if physical.holders == 0 {
            match physical.owner {
                Owner::Device(device) => self.usage[device].now -= physical.len,
                Owner::Host => self.host_page_bytes -= physical.len,
                Owner::OtherMachine => {}
            }
            self.returned.push(start..start + physical.len);
            self.physical.remove(&start);
        }
    }
}
