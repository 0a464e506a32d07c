//! The pool's memory as the driver sees it: getting pages or segments, and returning them.
//!
//! A page keeps its *home* address for life, and heaps know it by that address alone.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpu_sys::{Device, DevicePtr, ErrorKind, Mapping, Page, PlainMemory, Result};
use vramp_placement::Extent;

use super::addresses::AddressSpace;
use super::{Attempt, sizing};
use crate::family::{Budget, Charge};
use crate::graphs::PoolId;
use crate::request::{ByClass, Class, MIB};
use crate::snapshot::{Backing, BackingKind};
use crate::timeline::FINISHED;
use crate::{Config, Reservation, Strategy, Watcher};

/// Before growing by this much, ask whether the device has it, rather than fill it and roll back.
const ASK_FIRST: u64 = 512 * MIB;

type News = fn(&(dyn Watcher + 'static), &Reservation);

enum Memory {
    Page(Page, Option<Mapping>),
    Segment(PlainMemory),
}

/// One allocation of the driver.
struct Held {
    home: Range<DevicePtr>,
    class: Class,
    memory: Memory,
    _charge: Charge,
}

/// A wish for more memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growth {
    pub class: Class,
    /// Where new pages should begin. At least `least` addresses are vacant there.
    pub at: Option<DevicePtr>,
    pub least: u64,
    /// The size of the request behind it.
    pub request: u64,
}

/// What a store's memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    General,
    /// A graph's layout is made once and kept, and a program may have many private pools. So they
    /// spend driver calls to save memory and addresses.
    Graphs(PoolId),
}

impl Purpose {
    pub(super) fn address_step(self, device: &Device) -> u64 {
        if self == Self::General { device.total_memory() as u64 } else { 2048 * MIB }
    }
}

pub(crate) struct Store {
    purpose: Purpose,
    device: Device,
    has_pages: bool,
    granule: u64,
    is_exportable: bool,
    capacity: u64,
    /// It does not grow beyond this either. It is lowered for one attempt at a time.
    pub ceiling: u64,
    watcher: Option<Arc<dyn Watcher>>,
    headroom: u64,
    budget: Arc<Budget>,
    homes: ByClass<AddressSpace>,
    held: BTreeMap<DevicePtr, Held>,
    /// What the driver refused to take back. It is in no heap, and still counts as reserved.
    stranded: Vec<Held>,
    reserved: ByClass<u64>,
    pub peak_reserved: u64,
    outstanding: usize,
    driver_calls: u64,
}

/// Turns the driver's out-of-memory into a shortage.
pub(crate) fn unless_short<T>(outcome: Result<T>) -> Attempt<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Store {
    pub fn new(device: &Device, config: &Config, budget: Arc<Budget>, purpose: Purpose) -> Self {
        let total = device.total_memory() as u64;
        let has_pages = config.strategy == Strategy::Paged;
        let granule =
            device.page_granularity().filter(|_| has_pages).map_or(sizing::GRANULE, |it| it as u64);
        let homes = [1, 2, 0].map(|steps| steps * purpose.address_step(device));
        Self {
            purpose,
            device: device.clone(),
            has_pages,
            granule,
            is_exportable: config.exportable,
            capacity: config.limit.map_or(total, |limit| total.min(limit as u64)),
            ceiling: u64::MAX,
            watcher: config.watcher.clone(),
            headroom: budget.headroom.max(config.headroom as u64),
            budget,
            homes: ByClass(homes.map(|step| AddressSpace::new(device, step))),
            held: BTreeMap::new(),
            stranded: Vec::new(),
            reserved: ByClass::default(),
            peak_reserved: 0,
            outstanding: 0,
            driver_calls: 0,
        }
    }

    pub fn has_pages(&self) -> bool {
        self.has_pages
    }

    /// The most that can be reserved.
    pub fn capacity(&self) -> u64 {
        self.capacity.min(self.budget.limit())
    }

    /// As `capacity`, without the shared limit, which can be set below what is reserved.
    pub(super) fn own_capacity(&self) -> u64 {
        self.capacity
    }

    pub fn headroom(&self) -> u64 {
        self.headroom
    }

    /// How much more the limits and the headroom allow. It asks the device if `ask` or the
    /// headroom says so.
    pub fn room(&self, ask: bool) -> Result<u64> {
        let free = if ask || self.headroom > 0 {
            self.device.memory_info()?.free as u64
        } else {
            u64::MAX
        };
        Ok(self
            .capacity
            .min(self.ceiling)
            .saturating_sub(self.reserved())
            .min(self.budget.left())
            .min(free.saturating_sub(self.headroom)))
    }

    /// Counts `bytes` that the driver's pool is about to hand out, which has `cached` at hand.
    pub fn charge_outside(
        &self,
        bytes: u64,
        cached: impl FnOnce() -> Result<u64>,
    ) -> Attempt<Charge> {
        let fits = self.headroom == 0 || bytes <= cached()? || bytes <= self.room(true)?;
        Ok(self.budget.charge(bytes).filter(|_| fits))
    }

    /// Whether a segment could be freed now without waiting.
    pub fn can_free_at_once(&self) -> Result<bool> {
        Ok(!self.device.frees_are_held_off() && self.device.is_idle()?)
    }

    pub fn reserved(&self) -> u64 {
        self.reserved.0.iter().sum()
    }

    pub fn reserved_for(&self, class: Class) -> u64 {
        self.reserved[class]
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub fn driver_calls(&self) -> u64 {
        self.driver_calls + self.homes.0.iter().map(|space| space.driver_calls).sum::<u64>()
    }

    /// How many bytes of large pages could be added from `start` on.
    pub fn room_from(&self, start: DevicePtr) -> u64 {
        self.homes[Class::Large].vacant_from(start)
    }

    /// The addresses of the page or segment that holds `ptr`.
    pub fn home_around(&self, ptr: DevicePtr) -> Range<DevicePtr> {
        self.held_around(ptr).home.clone()
    }

    /// The class for which the memory at `ptr` was got.
    pub fn class_at(&self, ptr: DevicePtr) -> Class {
        self.held_around(ptr).class
    }

    /// The pages or segments that lie wholly in `range`.
    pub fn homes_within(&self, range: Range<DevicePtr>) -> impl Iterator<Item = Range<DevicePtr>> {
        let end = range.end;
        self.held
            .range(range)
            .map(|(_, held)| held.home.clone())
            .filter(move |home| home.end <= end)
    }

    /// The pages that begin in `range`, with their home addresses.
    pub fn pages_in(&self, range: Range<DevicePtr>) -> impl Iterator<Item = (DevicePtr, &Page)> {
        self.held.range(range).filter_map(|(&home, held)| match &held.memory {
            Memory::Page(page, _) => Some((home, page)),
            Memory::Segment(_) => None,
        })
    }

    /// All its pages or segments, for a snapshot.
    pub fn backing(&self) -> Vec<Backing> {
        let kind = if self.has_pages { BackingKind::Page } else { BackingKind::Segment };
        let describe =
            |held: &Held| Backing::new(held.home.clone(), kind, held.class == Class::Small);
        self.held.values().map(describe).collect()
    }

    /// The number and the bytes of allocations that could not be returned.
    pub fn stranded(&self) -> (usize, u64) {
        let bytes = self.stranded.iter().map(|held| held.home.end - held.home.start).sum();
        (self.stranded.len(), bytes)
    }

    /// Gets at least `growth.least` bytes, or nothing at all.
    pub fn grow(&mut self, growth: Growth) -> Attempt<Extent> {
        let generous = match growth.class {
            Class::Whole => growth.least,
            _ if self.purpose != Purpose::General => sizing::graph_step(self.reserved()),
            Class::Small => growth.least,
            Class::Large if self.has_pages => sizing::growth_step(self.page_len(0), growth.request),
            Class::Large => sizing::segment_len(growth.least.next_multiple_of(self.granule)),
        };
        self.grow_up_to(growth, generous)
    }

    /// As `grow`, and takes `generous` bytes if there is room for them.
    pub fn grow_up_to(&mut self, growth: Growth, generous: u64) -> Attempt<Extent> {
        let granule = if growth.class == Class::Whole { 1 } else { self.granule };
        let least = growth.least.next_multiple_of(granule);
        let allowed = self.room(least >= ASK_FIRST)? / granule * granule;
        if least > allowed {
            return Ok(None);
        }
        let generous = generous.next_multiple_of(granule).clamp(least, allowed);
        for most in [generous].into_iter().chain((generous > least).then_some(least)) {
            if let Some(charge) = self.budget.charge(most)
                && let Some(extent) = unless_short(self.acquire(growth, least..=most, charge))?
            {
                tracing::debug!(bytes = extent.len, reserved = self.reserved(), "grew");
                return Ok(Some(extent));
            }
        }
        Ok(None)
    }

    /// Returns the page or segment at `start`, which no work may use and no view may show.
    pub fn release_at(&mut self, start: DevicePtr) -> Result<()> {
        self.held.remove(&start).map_or(Ok(()), |held| self.release(held))
    }

    /// Tries again what the driver refused to take back.
    pub fn release_stranded(&mut self) -> Result<()> {
        let stranded = std::mem::take(&mut self.stranded);
        stranded.into_iter().map(|held| self.release(held)).fold(Ok(()), Result::and)
    }

    /// Returns everything. No work may use any of it.
    pub fn release_all(&mut self) -> Result<()> {
        self.stranded.extend(std::mem::take(&mut self.held).into_values());
        self.release_stranded()
    }

    /// The only function that returns device memory to the driver, and that lowers the counts.
    fn release(&mut self, mut held: Held) -> Result<()> {
        let homes = &mut self.homes[held.class];
        let outcome = match &mut held.memory {
            Memory::Segment(segment) => {
                self.driver_calls += 1;
                segment.free()
            }
            Memory::Page(page, mapping) => {
                mapping.as_mut().map_or(Ok(()), |mapping| homes.unmap(mapping)).and_then(|()| {
                    *mapping = None;
                    self.driver_calls += 1;
                    page.release().map(|()| homes.vacate(held.home.clone()))
                })
            }
        };
        if outcome.is_ok() {
            self.outstanding -= 1;
            self.reserved[held.class] -= held.home.end - held.home.start;
            self.tell(Watcher::released, &held.home, held.class);
        } else {
            self.stranded.push(held);
        }
        outcome
    }

    /// `charge` covers the most that may be got.
    fn acquire(
        &mut self,
        growth: Growth,
        bytes: RangeInclusive<u64>,
        mut charge: Charge,
    ) -> Result<Extent> {
        let (class, (least, most)) = (growth.class, bytes.into_inner());
        if !self.has_pages {
            self.driver_calls += 1;
            let segment = self.device.alloc(most as usize)?;
            let start = segment.ptr();
            self.hold(start..start + most, class, Memory::Segment(segment), charge);
            // Each is a region of its own, since a copy cannot span two.
            return Ok(Extent { start, len: most, stamp: FINISHED, region: start });
        }
        // An attempt that could not be rolled back may have left pages there.
        let at = growth.at.filter(|&at| self.homes[class].vacant_from(at) >= least);
        let start = at.map_or_else(|| self.homes[class].find(least), Ok)?;
        let end = start + most.min(self.homes[class].vacant_from(start));
        let (longest, mut at) = (self.page_len(growth.request), start);
        while at < end {
            let pages_left = (end - at).div_ceil(longest);
            let len = ((end - at) / pages_left).next_multiple_of(self.granule);
            if let Err(error) = self.add_page(at..at + len, class, charge.split(len)) {
                // What cannot be returned now is stranded, and so not lost.
                let added: Vec<_> = self.homes_within(start..at + len).collect();
                added.into_iter().for_each(|home| drop(self.release_at(home.start)));
                return Err(error);
            }
            at += len;
        }
        Ok(Extent { start, len: end - start, stamp: FINISHED, region: 0 })
    }

    fn add_page(&mut self, home: Range<DevicePtr>, class: Class, charge: Charge) -> Result<()> {
        self.driver_calls += 1;
        let page = match (home.end - home.start) as usize {
            len if self.is_exportable => self.device.create_exportable_page(len)?,
            len => self.device.create_page(len)?,
        };
        self.homes[class].occupy(home.clone());
        let (mapping, outcome) = match self.homes[class].map(home.start, &page) {
            Ok(mapping) => (Some(mapping), Ok(())),
            Err(error) => (None, Err(error)),
        };
        self.hold(home, class, Memory::Page(page, mapping), charge);
        outcome
    }

    fn hold(&mut self, home: Range<DevicePtr>, class: Class, memory: Memory, charge: Charge) {
        self.outstanding += 1;
        self.reserved[class] += home.end - home.start;
        self.peak_reserved = self.peak_reserved.max(self.reserved());
        self.tell(Watcher::reserved, &home, class);
        self.held.insert(home.start, Held { home, class, memory, _charge: charge });
    }

    fn tell(&self, news: News, home: &Range<DevicePtr>, class: Class) {
        let Some(watcher) = &self.watcher else { return };
        let reservation = Reservation {
            ptr: home.start,
            len: (home.end - home.start) as usize,
            is_for_small_blocks: class == Class::Small,
            private_pool: if let Purpose::Graphs(id) = self.purpose { Some(id) } else { None },
        };
        // The books are half changed, so its panic must stop here.
        let _ = catch_unwind(AssertUnwindSafe(|| news(&**watcher, &reservation)));
    }

    fn page_len(&self, request: u64) -> u64 {
        let len = match self.purpose {
            Purpose::General => sizing::page_len(self.reserved(), self.capacity(), request),
            Purpose::Graphs(_) => sizing::graph_step(self.reserved() + request),
        };
        (len / self.granule).max(1) * self.granule
    }

    fn held_around(&self, ptr: DevicePtr) -> &Held {
        self.held.range(..=ptr).next_back().expect("heaps hold only the store's addresses").1
    }
}
