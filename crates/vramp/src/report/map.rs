//! One allocator's memory at one moment: cells to draw, and where the waste is.

use std::collections::BTreeMap;

use vramp_trace::{Region, State};

use super::lanes::StreamLanes;
use super::moment::Owners;
use super::plan::Detail;
use crate::idle::{Idle, Kind, spans_by_kind};

const LISTED_POOLS: usize = 12;

#[derive(Default, serde::Serialize)]
pub struct Map {
    /// All its memory, of which `spilled` bytes are on the host.
    reserved: u64,
    spilled: u64,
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

struct Cell {
    /// `None` for several short spans together.
    kind: Option<Kind>,
    size: u64,
    /// The request of its block. For several spans, how much of them is live.
    bytes: u64,
    lane: usize,
    group: Option<u16>,
    /// The address of its region, if it is the first cell to start there.
    begins: Option<String>,
}

impl Map {
    pub fn with_spilled(self, spilled: u64) -> Self {
        Self { spilled, ..self }
    }

    pub fn new(
        regions: &[Region],
        requested: u64,
        owners: &Owners,
        streams: &StreamLanes,
        Detail { cells, .. }: Detail,
    ) -> Self {
        let spans = || regions.iter().flat_map(|region| &region.spans);
        let reserved = spans().map(|span| span.size).sum();
        let live: u64 = spans().filter(|it| it.state == State::Live).map(|it| it.size).sum();
        let grain = if spans().count() as u64 > cells { reserved / cells + 1 } else { 0 };
        let (mut idle, mut by_lane) = (Idle::default(), vec![Idle::default(); streams.count]);
        let mut pools = BTreeMap::<_, Pool>::new();
        for region in regions {
            let mut name = region.pool.as_deref();
            if name.is_some() && pools.len() >= LISTED_POOLS && !pools.contains_key(&name) {
                name = Some("other pools");
            }
            let pool = pools.entry(name).or_default();
            pool.regions += 1;
            let mut address = Some(region.address);
            for (kind, span) in spans_by_kind(region) {
                let lane = streams.lane(span.stream);
                pool.reserved += span.size;
                for idle in [&mut idle, &mut pool.idle, &mut by_lane[lane]] {
                    idle.add(kind, span.size);
                }
                if pool.cells.last_mut().is_some_and(|last| last.absorb(kind, span.size, grain)) {
                    continue;
                }
                let owner = owners.get(&span.block).filter(|_| kind == Kind::Live);
                pool.cells.push(Cell {
                    kind: Some(kind),
                    size: span.size,
                    bytes: owner.map_or(span.requested, |owner| owner.bytes),
                    lane,
                    group: owner.and_then(|owner| owner.group),
                    begins: address.take().map(|address| format!("{address:#x}")),
                });
            }
        }
        let named = |(name, pool): (Option<&str>, _)| Pool { name: name.map(Into::into), ..pool };
        let pools = pools.into_iter().map(named).collect();
        let rounding = live.saturating_sub(requested);
        Self { reserved, spilled: 0, requested, rounding, idle, pools, by_lane }
    }
}

/// As a list, since the keys would be most of a large page. `cellsOf` in map.js names them again.
impl serde::Serialize for Cell {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.kind, self.size, self.bytes, self.lane, self.group, &self.begins)
            .serialize(serializer)
    }
}

impl Cell {
    /// Takes in the next span if both are shorter than `grain`, and says whether it did.
    fn absorb(&mut self, kind: Kind, size: u64, grain: u64) -> bool {
        let absorbs = self.size.max(size) < grain;
        if absorbs {
            let live = |kind, size| if kind == Kind::Live { size } else { 0 };
            let own = self.kind.map_or(self.bytes, |kind| live(kind, self.size));
            (self.kind, self.group) = (None, None);
            (self.size, self.bytes) = (self.size + size, own + live(kind, size));
        }
        absorbs
    }
}
