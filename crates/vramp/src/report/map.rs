//! One allocator's memory at one moment: cells to draw, and where the waste is.

use std::collections::BTreeMap;

use vramp_trace::{Region, Span, State};

use super::lanes::StreamLanes;
use super::moment::{Blocks, Moment};

/// About the pixels of the map's rows laid end to end. Beyond so many spans, short ones are merged.
const MAX_CELLS: u64 = 8000;
const LISTED_POOLS: usize = 12;

#[derive(Default, serde::Serialize)]
pub struct Map {
    reserved: u64,
    requested: u64,
    /// In live blocks, beyond what was asked for.
    rounding: u64,
    /// The sums of the pools' figures.
    idle: Idle,
    pools: Vec<Pool>,
    by_lane: Vec<Idle>,
}

#[derive(Default, serde::Serialize)]
struct Pool {
    name: Option<String>,
    reserved: u64,
    regions: usize,
    idle: Idle,
    cells: Vec<Cell>,
}

/// Memory in no live block.
#[derive(Clone, Default, serde::Serialize)]
struct Idle {
    pending: u64,
    /// Free, in a region that also holds blocks.
    holes: u64,
    /// In regions that hold none.
    unused: u64,
    longest: u64,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Live,
    Pending,
    Hole,
    Unused,
    /// Several short spans.
    Mixed,
}

#[derive(serde::Serialize)]
struct Cell {
    kind: Kind,
    size: u64,
    /// The request of its block. For a mixed cell, how much of it is live.
    bytes: u64,
    lane: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<usize>,
    /// The address of the region that begins with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    begins: Option<String>,
}

impl Map {
    pub fn new(
        regions: &[Region],
        requested: u64,
        blocks: &Blocks,
        streams: &StreamLanes,
        moment: &Moment,
    ) -> Self {
        let spans = || regions.iter().flat_map(|region| &region.spans);
        let reserved = spans().map(|span| span.size).sum();
        let live: u64 = spans().filter(|it| it.state == State::Live).map(|it| it.size).sum();
        let grain = if spans().count() as u64 > MAX_CELLS { reserved / MAX_CELLS + 1 } else { 0 };
        let (mut idle, mut by_lane) = (Idle::default(), vec![Idle::default(); streams.count]);
        let mut pools = BTreeMap::<_, Pool>::new();
        for region in regions {
            let mut name = region.pool.as_deref();
            if name.is_some() && pools.len() >= LISTED_POOLS && !pools.contains_key(&name) {
                name = Some("other pools");
            }
            let pool = pools.entry(name).or_default();
            pool.regions += 1;
            let is_unused = region.spans.iter().all(|span| span.state == State::Free);
            for (index, span) in region.spans.iter().enumerate() {
                let (kind, lane) = (Kind::of(span, is_unused), streams.lane(span.stream));
                pool.reserved += span.size;
                for idle in [&mut idle, &mut pool.idle, &mut by_lane[lane]] {
                    idle.add(kind, span.size);
                }
                if pool.cells.last_mut().is_some_and(|last| last.absorb(kind, span.size, grain)) {
                    continue;
                }
                let block = blocks.get(&span.block).filter(|_| kind == Kind::Live);
                pool.cells.push(Cell {
                    kind,
                    size: span.size,
                    bytes: block.map_or(span.requested, |block| block.bytes),
                    lane,
                    group: block.and_then(|block| moment.group_of(block)),
                    begins: (index == 0).then(|| format!("{:#x}", region.address)),
                });
            }
        }
        let named = |(name, pool): (Option<&str>, _)| Pool { name: name.map(Into::into), ..pool };
        let pools = pools.into_iter().map(named).collect();
        Self { reserved, requested, rounding: live.saturating_sub(requested), idle, pools, by_lane }
    }
}

impl Kind {
    fn of(span: &Span, is_in_unused_region: bool) -> Self {
        match span.state {
            State::Live => Self::Live,
            State::Pending => Self::Pending,
            _ if is_in_unused_region => Self::Unused,
            _ => Self::Hole,
        }
    }
}

impl Idle {
    fn add(&mut self, kind: Kind, size: u64) {
        match kind {
            Kind::Live | Kind::Mixed => return,
            Kind::Pending => return self.pending += size,
            Kind::Hole => self.holes += size,
            Kind::Unused => self.unused += size,
        }
        self.longest = self.longest.max(size);
    }
}

impl Cell {
    /// Takes in the next span if both are shorter than `grain`, and says whether it did.
    fn absorb(&mut self, kind: Kind, size: u64, grain: u64) -> bool {
        let absorbs = self.size.max(size) < grain;
        if absorbs {
            let live = |kind, size| if kind == Kind::Live { size } else { 0 };
            let own =
                if self.kind == Kind::Mixed { self.bytes } else { live(self.kind, self.size) };
            (self.kind, self.group) = (Kind::Mixed, None);
            (self.size, self.bytes) = (self.size + size, own + live(kind, size));
        }
        absorbs
    }
}
