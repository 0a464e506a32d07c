//! The cache's placement for one stream, on pages that do not exist.

use std::cell::RefCell;
use std::convert::Infallible;
use std::ops::Range;
use std::rc::Rc;

use crate::aliases::Run;
use crate::heap::Extent;
use crate::heaps::Heaps;
use crate::holes::Hole;
use crate::page_map::{PageMap, Purpose};
use crate::pick::Pick;
use crate::policy::{Attempt, Backing, Need, Placed, StreamMemory, place_large, place_small};
use crate::request::{Class, MAX_LEN, ReclaimLevel, Request, size_for};
use crate::sizing::GRANULE;

/// Places blocks as a cache with the default settings does on one stream, with no device.
///
/// ```
/// let mut model = vramp_placement::Model::new(80 << 30);
/// let [first, _second, third] = [(); 3].map(|()| model.alloc(1 << 30).expect("it fits"));
/// model.free(first);
/// model.free(third);
/// let _joined = model.alloc(2 << 30).expect("it fits");
/// assert_eq!(model.map().peak_reserved, 3 << 30);
/// assert!(model.map().aliases.pages_moved > 0);
/// ```
#[derive(Debug)]
pub struct Model {
    map: PageMap<(), Rc<()>>,
    heaps: RefCell<Heaps>,
    capacity: u64,
    next_address: u64,
    allocated: u64,
    /// The most bytes that were live after a miss.
    demand: u64,
    allocations: u64,
}

/// A live block of a [`Model`].
#[derive(Debug)]
#[must_use = "its memory stays in use until it is passed to `free`"]
pub struct ModelBlock {
    placed: Placed<Rc<()>>,
    size: u64,
}

impl Model {
    /// A model of a device with this many bytes.
    pub fn new(capacity: u64) -> Self {
        let (map, heaps) =
            (PageMap::new(Purpose::General, Some(GRANULE), false), RefCell::default());
        Self {
            map,
            heaps,
            capacity,
            next_address: GRANULE,
            allocated: 0,
            demand: 0,
            allocations: 0,
        }
    }

    /// Its pages and aliases.
    pub fn map(&self) -> &PageMap<(), Rc<()>> {
        &self.map
    }

    /// `None` if the block is empty or does not fit.
    pub fn alloc(&mut self, len: usize) -> Option<ModelBlock> {
        let size =
            (1..=self.capacity.min(MAX_LEN)).contains(&(len as u64)).then(|| size_for(len))?;
        let placed = match self.heaps.get_mut().alloc(size) {
            Some(block) => Placed::Block(block),
            None => self.miss(Request::unaligned(size))?,
        };
        self.allocated += size;
        self.allocations += 1;
        Some(ModelBlock { placed, size })
    }

    /// Takes back one of its blocks.
    pub fn free(&mut self, ModelBlock { placed, size }: ModelBlock) {
        let heaps = self.heaps.get_mut();
        match placed {
            Placed::Block(block) => heaps.free(block, size, || 0),
            Placed::Stitched { blocks, .. } => {
                blocks.into_iter().for_each(|id| heaps[Class::Large].free(id, 0));
            }
        }
        self.allocated -= size;
    }

    fn miss(&mut self, request: Request) -> Option<Placed<Rc<()>>> {
        let placed = [ReclaimLevel::Usual, ReclaimLevel::Thorough, ReclaimLevel::LastResort]
            .into_iter()
            .find_map(|level| {
                let need = Need { request, level, limit: u64::MAX };
                let Ok(placed) = match request.class() {
                    Class::Small => place_small(self, need).map(|block| block.map(Placed::Block)),
                    _ => place_large(self, need),
                };
                placed
            })?;
        self.demand = self.demand_with(request.size);
        Some(placed)
    }

    /// Leaves a gap after them, as between two of the driver's reservations.
    fn new_addresses(&mut self, len: u64) -> u64 {
        let start = self.next_address;
        self.next_address += len.next_multiple_of(GRANULE) + GRANULE;
        start
    }
}

impl Backing for Model {
    type Page = ();
    type Alias = Rc<()>;
    type Error = Infallible;

    fn map(&self) -> &PageMap<(), Rc<()>> {
        &self.map
    }

    fn map_mut(&mut self) -> &mut PageMap<(), Rc<()>> {
        &mut self.map
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn room_within_limits(&self) -> u64 {
        self.capacity - self.map.reserved()
    }

    fn room_for(&self, _bytes: u64) -> Result<u64, Infallible> {
        Ok(self.room_within_limits())
    }

    fn reserve_addresses(
        &mut self,
        class: Class,
        len: u64,
        _held: u64,
    ) -> Attempt<u64, Infallible> {
        let len = len.max(2 * self.capacity.next_multiple_of(GRANULE));
        let start = self.new_addresses(len);
        self.map.vacant[class].insert(start..start + len);
        Ok(Some(start))
    }

    fn add_pages(&mut self, class: Class, pages: &[Range<u64>]) -> Attempt<(), Infallible> {
        pages.iter().for_each(|page| self.map.insert(page.clone(), class, ()));
        Ok(Some(()))
    }

    fn add_segment(&mut self, class: Class, len: u64) -> Attempt<u64, Infallible> {
        let start = self.new_addresses(len);
        self.map.insert(start..start + len, class, ());
        Ok(Some(start))
    }

    fn add_alias(
        &mut self,
        pieces: Vec<Range<u64>>,
        whole_pages: Vec<Range<u64>>,
    ) -> Attempt<Run<Rc<()>>, Infallible> {
        let pages = whole_pages.iter().flat_map(|range| self.map.within(range.clone()));
        let pages: Vec<_> = pages.map(|page| page.start).collect();
        let start = self.new_addresses(whole_pages.iter().map(|it| it.end - it.start).sum());
        let aliases = &mut self.map.aliases;
        let (index, run) =
            (aliases.list.len(), aliases.add(start, (pieces, whole_pages), Rc::default()));
        aliases.pages_moved += pages.len() as u64;
        aliases.list[index].pages = pages;
        Ok(Some(run))
    }

    fn remove_alias_if_unused(&mut self, index: usize) -> Result<bool, Infallible> {
        let list = &mut self.map.aliases.list;
        Ok((Rc::strong_count(&list[index].data) == 1).then(|| list.remove(index)).is_some())
    }
}

impl StreamMemory for Model {
    type Backing = Self;

    fn backing(&self) -> &Self {
        self
    }

    fn backing_mut(&mut self) -> &mut Self {
        self
    }

    fn with_heaps<T>(&self, body: impl FnOnce(&mut Heaps, u64) -> T) -> T {
        body(&mut self.heaps.borrow_mut(), 0)
    }

    fn allocated(&self) -> u64 {
        self.allocated
    }

    fn allocations(&self) -> u64 {
        self.allocations
    }

    fn demand_with(&self, len: u64) -> u64 {
        self.demand.max(self.allocated + len)
    }

    fn idle_small_bytes(&self) -> u64 {
        self.with_heaps(|heaps, _| heaps[Class::Small].free_len() + heaps.recent_bytes())
    }

    fn release_idle_large(&mut self, bytes: u64) -> Result<(), Infallible> {
        let heap = &mut self.heaps.get_mut()[Class::Large];
        let Some(hole) = heap.free_ranges(self.map.holds_a_page()).min_by_key(|it| it.len) else {
            return Ok(());
        };
        let pages = self.map.last_within(hole.range(), bytes);
        let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return Ok(()) };
        let block = heap.carve(&hole, first.start..last.end);
        heap.detach(block.id);
        for page in pages {
            self.map.remove(page.start);
            for alias in
                self.map.aliases.list.iter_mut().filter(|it| it.pages.contains(&page.start))
            {
                alias.pages.retain(|&start| start != page.start);
                alias.retire();
            }
        }
        Ok(())
    }

    fn take_from_small(&self, pick: Pick<'_>) -> Result<(), Infallible> {
        let heaps = &mut *self.heaps.borrow_mut();
        heaps.flush_recent(0);
        let extents: Vec<Extent> = pick.take(&mut heaps[Class::Small], 0);
        extents.into_iter().for_each(|extent| heaps[Class::Large].attach(extent));
        Ok(())
    }
}
