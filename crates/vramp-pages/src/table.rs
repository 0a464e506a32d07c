//! Getting pages from the driver, mapping them, and returning them.

use std::ops::Range;
use std::sync::Arc;

use gpu_sys::{Device, DevicePtr, Error, ErrorKind, Result, SuppliedMemory};
use rangemap::RangeSet;
use vramp_placement::policy::Backing;
use vramp_placement::{
    Class, Extent, Location, MAX_LEN, MIB, Page, PageMap, PageState, Purpose, Run,
};

use crate::addresses::Addresses;
use crate::alias_uses::AliasUses;
use crate::budget::{Budget, Charge};
use crate::free_memory::FreeMemory;
use crate::host::{self, HostObstacle};
use crate::page::{AliasMapping, Memory, Source};
use crate::supply::{Delivery, Order, Supply};

/// Before growing by this much, ask whether the device has it, rather than fill it and roll back.
const ASK_FIRST: u64 = 512 * MIB;

const ADDRESSES_PER_BYTE: u64 = 16;
const LEAST_ADDRESSES: u64 = 1024 * MIB;

/// `None` means that memory is short.
pub type Attempt<T> = Result<Option<T>>;

/// Is told of each page that is got or returned. It must not panic.
pub type Listener = Box<dyn Fn(Change, &Page<Memory>) + Send>;

/// What has happened to a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It has been got from the driver.
    Reserved,
    /// It is about to be returned, and is still there.
    Releasing,
    /// It has been returned.
    Released,
    /// As `Releasing`, but it is to keep its addresses.
    FallingAsleep,
    /// Its memory has been returned, and it has only its addresses.
    Slept,
    /// It has memory again.
    Woke,
    /// It was asleep, and now its addresses have gone too.
    Forgotten,
    /// It was on the host, and is now on the device.
    Moved,
}

/// How a table makes pages.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What they are for.
    pub purpose: Purpose,
    /// Where they come from.
    pub supply: Supply,
    /// Whether other processes can be given them.
    pub is_exportable: bool,
    /// As [`PageMap::keeps_aliases`].
    pub keeps_aliases: bool,
    /// Whether to reserve addresses for the whole device at once, as suits a cache's first pool.
    pub may_fill_device: bool,
    /// The table's own limit, which holds beside its budget's.
    pub limit: u64,
    /// The same for what to leave free on the device.
    pub headroom: u64,
    /// What its host pages count against. With none it makes no such pages.
    pub host_budget: Option<Arc<Budget>>,
}

/// One pool's pages. Dropping it with pages left defers their release to the device.
pub struct PageTable {
    pub(crate) map: PageMap<Memory, Arc<AliasUses>>,
    pub(crate) device: Device,
    pub(crate) settings: Settings,
    pub(crate) budget: Arc<Budget>,
    pub(crate) addresses: Addresses,
    pub(crate) vacant_for_aliases: RangeSet<DevicePtr>,
    pub(crate) listener: Listener,
    pub(crate) sleeping_bytes: u64,
    pub(crate) copiers: u32,
    /// What a graph pool is to get from its source, and to give back to it.
    order: Option<Order>,
    returns: Vec<SuppliedMemory>,
    host_obstacle: Option<HostObstacle>,
    free_memory: FreeMemory,
}

/// Turns the driver's out-of-memory into a shortage.
pub fn unless_short<T>(outcome: Result<T>) -> Attempt<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl PageTable {
    /// A table with no pages.
    pub fn new(
        device: &Device,
        settings: Settings,
        budget: &Arc<Budget>,
        listener: Listener,
    ) -> Self {
        let has_pages = matches!(settings.supply, Supply::Pages);
        let granule = device.page_granularity().filter(|_| has_pages).map(|it| it as u64);
        let limit = match settings.supply {
            Supply::Source(_) => settings.limit.min(MAX_LEN),
            _ => settings.limit.min(device.total_memory() as u64),
        };
        Self {
            map: PageMap::new(settings.purpose, granule, settings.keeps_aliases),
            device: device.clone(),
            settings: Settings { limit, ..settings },
            budget: budget.clone(),
            addresses: Addresses::default(),
            vacant_for_aliases: RangeSet::new(),
            listener,
            sleeping_bytes: 0,
            copiers: 0,
            order: None,
            returns: Vec::new(),
            host_obstacle: None,
            free_memory: FreeMemory::default(),
        }
    }

    /// Whether other code supplies its segments.
    pub fn has_source(&self) -> bool {
        matches!(self.settings.supply, Supply::Source(_))
    }

    /// The segment for lack of which a graph pool's table has just failed to grow.
    pub fn take_order(&mut self) -> Option<Order> {
        self.order.take()
    }

    /// Why it has just failed to make host pages.
    pub fn take_host_obstacle(&mut self) -> Option<HostObstacle> {
        self.host_obstacle.take()
    }

    /// Adds the segment that was ordered. The caller puts the result in a heap of that class.
    pub fn add_delivery(&mut self, delivery: Delivery) -> Result<(Class, Extent)> {
        let Delivery { order: Order { class, len, charge, .. }, memory } = delivery;
        let start = memory.ptr();
        if self.map.has_any_of(start..start + len) {
            // Giving it back would free the segment that is in use.
            std::mem::forget(memory);
            let message =
                format!("the pool's own allocator gave {start:#x}, which the pool has already");
            return Err(Error::invalid_argument(message));
        }
        self.addresses.driver_calls += 1;
        self.insert(start..start + len, class, Source::Supplied(Some(memory)), charge);
        Ok((class, Extent { start, len, stamp: 0, region: start }))
    }

    /// The segments that a graph pool's table has released. No work uses them.
    pub fn take_returns(&mut self) -> Vec<SuppliedMemory> {
        std::mem::take(&mut self.returns)
    }

    /// What it leaves free on the device.
    pub fn headroom(&self) -> u64 {
        self.settings.headroom.max(self.budget.headroom())
    }

    /// The bytes of its pages that are on the device.
    pub fn held_bytes(&self) -> u64 {
        self.map.reserved() - self.sleeping_bytes
    }

    /// The bytes of the others, which have only their addresses.
    pub fn sleeping_bytes(&self) -> u64 {
        self.sleeping_bytes
    }

    /// Driver calls that got, mapped or returned memory or addresses.
    pub fn driver_calls(&self) -> u64 {
        self.addresses.driver_calls
    }

    /// How much more the limits, the headroom and the device's free memory allow.
    pub fn room(&self) -> Result<u64> {
        self.room_for(u64::MAX)
    }

    /// Counts `bytes` that the driver's own pool is about to hand out, which has `cached` at hand.
    pub fn charge_outside(
        &self,
        bytes: u64,
        cached: impl FnOnce() -> Result<u64>,
    ) -> Attempt<Charge> {
        let fits = self.headroom() == 0 || bytes <= cached()? || bytes <= self.room()?;
        Ok(self.budget.charge(bytes).filter(|_| fits))
    }

    /// Unmaps the page at `start` everywhere, and returns it to the driver. No work may use it, and
    /// it must be in no heap. After a failure it is [stranded](PageState::Stranded).
    pub fn release(&mut self, start: DevicePtr) -> Result<()> {
        let is_asleep = self.map.get_mut(start).is_some_and(|page| page.data.is_asleep());
        if self.map.strand(start) && !is_asleep {
            (self.listener)(Change::Releasing, self.map.around(start));
        }
        while let Some(last) = self.map.get_mut(start).and_then(|it| it.data.aliases.last()) {
            let alias = last.alias;
            self.unmap_from_alias(start, alias)?;
        }
        self.give_back(start)?;
        match self.map.remove(start) {
            Some(page) if is_asleep => {
                self.sleeping_bytes -= page.range.end - page.range.start;
                (self.listener)(Change::Forgotten, &page);
            }
            Some(page) => (self.listener)(Change::Released, &page),
            None => {}
        }
        Ok(())
    }

    /// Returns the memory of the page at `start`, which is mapped in no alias. This is the only function
    /// that returns device memory.
    pub(crate) fn give_back(&mut self, start: DevicePtr) -> Result<()> {
        match self.map.get_mut(start).map(|page| &mut page.data.source) {
            Some(Source::Created { page, primary }) => {
                self.addresses.unmap(primary)?;
                self.addresses.driver_calls += 1;
                page.release()?;
            }
            Some(Source::Plain(segment)) => {
                self.addresses.driver_calls += 1;
                segment.free()?;
            }
            Some(Source::Supplied(segment)) => {
                self.addresses.driver_calls += 1;
                match self.settings.purpose {
                    Purpose::Graphs => self.returns.extend(segment.take()),
                    _ => segment.iter_mut().try_for_each(SuppliedMemory::free)?,
                }
            }
            Some(Source::Asleep) | None => {}
        }
        Ok(())
    }

    /// Releases each of these pages, also after a failure, and returns the first error.
    pub fn release_each(&mut self, pages: Vec<Range<DevicePtr>>) -> Result<()> {
        pages.into_iter().map(|page| self.release(page.start)).fold(Ok(()), Result::and)
    }

    /// Tries again what the driver refused to take back.
    pub fn release_stranded(&mut self) -> Result<()> {
        if !self.map.has_stranded() {
            return Ok(());
        }
        let stranded = self.map.pages().filter(|page| page.state() == PageState::Stranded);
        self.release_each(stranded.map(|page| page.range.clone()).collect())
    }

    /// Unmaps all aliases. No work may use any of them.
    pub fn remove_aliases(&mut self) -> Result<()> {
        (0..self.map.aliases.list.len()).rev().try_for_each(|index| self.remove_alias(index))
    }

    /// Returns everything. No work may use any of it.
    pub fn release_all(&mut self) -> Result<()> {
        self.remove_aliases()?;
        self.release_each(self.map.pages().map(|page| page.range.clone()).collect())
    }

    /// After a failure, those that were made are in the table but not mapped.
    fn create_and_map(
        &mut self,
        class: Class,
        ranges: &[Range<DevicePtr>],
        mut charge: Charge,
    ) -> Result<()> {
        let mut pages = Vec::with_capacity(ranges.len());
        let created = ranges.iter().try_for_each(|range| {
            self.create_page(range, Location::of_new(class)).map(|page| pages.push(page))
        });
        let mapped =
            created.and_then(|()| self.addresses.map(ranges[0].start, &Vec::from_iter(&pages)));
        let failure = mapped.as_ref().err().cloned();
        let mut mappings = mapped.into_iter().flatten();
        for (range, page) in ranges.iter().zip(pages) {
            let source = Source::Created { page, primary: mappings.next() };
            self.insert(range.clone(), class, source, charge.split(range.end - range.start));
        }
        failure.map_or(Ok(()), Err)
    }

    pub(crate) fn create_page(
        &mut self,
        range: &Range<DevicePtr>,
        location: Location,
    ) -> Result<gpu_sys::Page> {
        self.addresses.driver_calls += 1;
        match (range.end - range.start) as usize {
            len if location == Location::Host => self.device.create_host_page(len),
            len if self.settings.is_exportable => self.device.create_exportable_page(len),
            len => self.device.create_page(len),
        }
    }

    fn insert(&mut self, range: Range<DevicePtr>, class: Class, source: Source, charge: Charge) {
        let start = range.start;
        self.map.insert(range, class, Memory::new(source, charge));
        (self.listener)(Change::Reserved, self.map.around(start));
    }

    /// Maps these pages side by side in the alias with this index.
    fn map_into_alias(&mut self, index: usize, pages: Vec<Range<DevicePtr>>) -> Result<()> {
        let alias = self.map.aliases.list[index].addresses.start;
        let handle_of = |range: &Range<_>| self.map.around(range.start).data.handle();
        let mappings = self.addresses.map(alias, &Vec::from_iter(pages.iter().map(handle_of)))?;
        for (range, mapping) in pages.into_iter().zip(mappings) {
            let page = self.map.get_mut(range.start).expect("it was just found");
            page.data.aliases.push(AliasMapping {
                alias,
                at: mapping.ptr(),
                mapping: Some(mapping),
            });
            self.map.aliases.list[index].pages.push(range.start);
        }
        Ok(())
    }

    /// Removes one mapping of the page at `start` from the alias that begins at `alias`.
    fn unmap_from_alias(&mut self, start: DevicePtr, alias: DevicePtr) -> Result<()> {
        const LISTED: &str = "a page and an alias list each other";
        let index = self.map.aliases.index_of(alias).expect(LISTED);
        self.map.aliases.list[index].retire();
        let mappings = &mut self.map.get_mut(start).expect(LISTED).data.aliases;
        let mapping = mappings.iter().rposition(|it| it.alias == alias).expect(LISTED);
        self.addresses.unmap(&mut mappings[mapping].mapping)?;
        mappings.swap_remove(mapping);
        let pages = &mut self.map.aliases.list[index].pages;
        pages.swap_remove(pages.iter().rposition(|&it| it == start).expect(LISTED));
        Ok(())
    }

    /// After a failure the alias stays, retired, for a later eviction.
    fn remove_alias(&mut self, index: usize) -> Result<()> {
        self.map.aliases.list[index].retire();
        while let Some(&page) = self.map.aliases.list[index].pages.last() {
            self.unmap_from_alias(page, self.map.aliases.list[index].addresses.start)?;
        }
        self.vacant_for_aliases.insert(self.map.aliases.list.remove(index).addresses);
        Ok(())
    }

    /// Reserves at least `len` addresses for a user that has `held` bytes.
    ///
    /// A block cannot span two reservations, so they should be few. But a process has addresses for
    /// only a thousand times a large device, so they grow with their user, to twice the device.
    fn reserve(&mut self, len: u64, held: u64) -> Attempt<Range<DevicePtr>> {
        let in_proportion = (ADDRESSES_PER_BYTE * (held + len)).max(LEAST_ADDRESSES);
        let step = in_proportion.min(2 * self.device.total_memory() as u64);
        unless_short(self.addresses.reserve(&self.device, len, step))
    }

    /// Takes `len` addresses from those that are kept for aliases, and returns the first.
    pub(crate) fn take_alias_addresses(&mut self, len: u64) -> Attempt<DevicePtr> {
        let vacant = self.vacant_for_aliases.iter().find(|it| it.end - it.start >= len).cloned();
        let vacant =
            vacant.map_or_else(|| self.reserve(len, self.expected_bytes()), |it| Ok(Some(it)))?;
        Ok(vacant.map(|vacant| {
            self.vacant_for_aliases.insert(vacant.clone());
            self.vacant_for_aliases.remove(vacant.start..vacant.start + len);
            vacant.start
        }))
    }

    /// Counts `bytes` of new pages against the budget of their location.
    fn charge(&mut self, location: Location, bytes: u64) -> Attempt<Charge> {
        match (location, &self.settings.host_budget) {
            (Location::Device, _) => Ok(self.budget.charge(bytes)),
            (Location::Host, None) => Ok(None),
            (Location::Host, Some(budget)) => {
                let charge = host::charge(budget, &self.device, bytes)?;
                Ok(charge.map_err(|obstacle| self.host_obstacle = Some(obstacle)).ok())
            }
        }
    }

    /// The room, if the device has `free` bytes.
    fn room_if_free(&self, free: u64) -> u64 {
        self.room_within_limits().min(free.saturating_sub(self.headroom()))
    }

    /// What to assume that the user of a first reservation will have.
    fn expected_bytes(&self) -> u64 {
        if self.settings.may_fill_device { self.capacity() } else { self.map.reserved() }
    }
}

impl Backing for PageTable {
    type Page = Memory;
    type Alias = Arc<AliasUses>;
    type Error = gpu_sys::Error;

    #[inline]
    fn map(&self) -> &PageMap<Memory, Self::Alias> {
        &self.map
    }

    #[inline]
    fn map_mut(&mut self) -> &mut PageMap<Memory, Self::Alias> {
        &mut self.map
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.settings.limit.min(self.budget.limit())
    }

    fn room_within_limits(&self) -> u64 {
        let within_limits =
            self.settings.limit.saturating_sub(self.map.reserved()).min(self.budget.left());
        let of_device =
            (self.device.total_memory() as u64).saturating_sub(self.budget.spent_on_device());
        if self.has_source() { within_limits } else { within_limits.min(of_device) }
    }

    fn room_for(&self, bytes: u64) -> Result<u64> {
        let must_ask = !self.has_source() && (bytes >= ASK_FIRST || self.headroom() > 0);
        let free =
            if must_ask { self.free_memory.ask(&self.device, &self.budget)? } else { u64::MAX };
        Ok(self.room_if_free(free))
    }

    fn likely_room(&self, bytes: u64) -> Result<u64> {
        match self.free_memory.estimate(&self.budget).filter(|_| bytes < ASK_FIRST) {
            Some(free) => Ok(self.room_if_free(free)),
            None => self.room(),
        }
    }

    fn may_spill(&mut self, bytes: u64) -> bool {
        let is_allowed = self.settings.host_budget.as_ref().is_some_and(|it| bytes <= it.left());
        self.host_obstacle = (!is_allowed).then_some(HostObstacle::Limit);
        is_allowed
    }

    fn reserve_addresses(&mut self, class: Class, len: u64, held: u64) -> Attempt<DevicePtr> {
        let is_first = self.map.vacant[class].is_empty();
        let range = self.reserve(len, if is_first { self.expected_bytes() } else { held })?;
        self.map.vacant[class].extend(range.clone());
        Ok(range.map(|range| range.start))
    }

    fn add_pages(&mut self, class: Class, pages: &[Range<DevicePtr>]) -> Attempt<()> {
        let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return Ok(Some(())) };
        let location = Location::of_new(class);
        let Some(charge) = self.charge(location, last.end - first.start)? else { return Ok(None) };
        let outcome = self.create_and_map(class, pages, charge);
        match outcome {
            Ok(()) => tracing::debug!(
                bytes = last.end - first.start,
                reserved = self.map.reserved(),
                "grew"
            ),
            // What cannot be returned now is stranded, and so not lost.
            Err(_) => drop(self.release_each(self.map.within(first.start..last.end).collect())),
        }
        match (outcome, self.settings.host_budget.as_ref().filter(|_| location == Location::Host)) {
            (Ok(()), Some(budget)) => {
                budget.note_peak();
                Ok(Some(()))
            }
            (Err(error), Some(_)) if host::is_refusal(&error) => {
                self.host_obstacle = Some(HostObstacle::Driver(error));
                Ok(None)
            }
            (outcome, _) => unless_short(outcome),
        }
    }

    fn add_segment(&mut self, class: Class, len: u64) -> Attempt<DevicePtr> {
        if let Supply::Source(source) = &self.settings.supply {
            let Some(charge) = self.budget.charge_supplied(len) else { return Ok(None) };
            let order = Order { source: source.clone(), class, len, charge };
            if self.settings.purpose == Purpose::Graphs {
                self.order = Some(order);
                return Ok(None);
            }
            let delivery = unless_short(order.fetch(&self.device))?;
            return delivery.map(|it| Ok(self.add_delivery(it)?.1.start)).transpose();
        }
        let Some(charge) = self.budget.charge(len) else { return Ok(None) };
        self.addresses.driver_calls += 1;
        Ok(unless_short(self.device.alloc(len as usize))?.map(|segment| {
            let start = segment.ptr();
            self.insert(start..start + len, class, Source::Plain(segment), charge);
            tracing::debug!(bytes = len, reserved = self.map.reserved(), "grew");
            start
        }))
    }

    fn add_alias(
        &mut self,
        pieces: Vec<Range<DevicePtr>>,
        whole_pages: Vec<Range<DevicePtr>>,
    ) -> Attempt<Run<Self::Alias>> {
        let len: u64 = whole_pages.iter().map(|range| range.end - range.start).sum();
        let Some(start) = self.take_alias_addresses(len)? else { return Ok(None) };
        let pages: Vec<_> = whole_pages.iter().flat_map(|it| self.map.within(it.clone())).collect();
        let (index, moved) = (self.map.aliases.list.len(), pages.len() as u64);
        let run = self.map.aliases.add(start, (pieces, whole_pages), Arc::default());
        if let Err(error) = self.map_into_alias(index, pages) {
            let _ = self.remove_alias(index);
            return unless_short(Err(error));
        }
        self.map.aliases.pages_moved += moved;
        tracing::debug!(pages = moved, pieces = run.pieces.len(), "stitched holes");
        Ok(Some(run))
    }

    fn remove_alias_if_unused(&mut self, index: usize) -> Result<bool> {
        let is_unused = self.map.aliases.list[index].data.are_over()?;
        if is_unused {
            self.remove_alias(index)?;
        }
        Ok(is_unused)
    }
}

impl std::fmt::Debug for PageTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PageTable({} pages on {:?})", self.map.count(), self.device)
    }
}
