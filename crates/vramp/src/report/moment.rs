//! The blocks that are live at one of the moments which the page can show.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use vramp_trace::{Place, Region, Site, State};

use super::lanes::StreamLanes;
use super::plan::{Occasion, Stop};
use super::sites::{Label, Sites, Stack};
use crate::verdict::Verdict;

#[derive(Clone)]
pub struct Block {
    pub bytes: u64,
    pub lane: usize,
    pub pool: Option<Arc<str>>,
    pub site: Option<Site>,
    pub since: Option<Place>,
}

/// What a map needs to know of a block.
#[derive(Clone, Copy)]
pub struct Owner {
    pub bytes: u64,
    /// Its call site among the moment's groups, if that is listed.
    pub group: Option<u16>,
}

#[derive(serde::Serialize)]
pub struct Moment {
    occasion: Occasion,
    /// How many calls are done.
    call: u64,
    /// Where the last of them stands in the file.
    pub place: Option<String>,
    pub refusal: Option<Refusal>,
    requested: u64,
    /// By pool, the requested bytes that sleep. Nothing else here counts them.
    pub asleep: Vec<(Option<String>, u64)>,
    count: usize,
    largest: Vec<Listed>,
    /// By call site, the largest first.
    groups: Vec<Group>,
    /// With those that are not listed.
    group_count: usize,
    #[serde(skip)]
    group_indices: HashMap<Label, u16>,
}

/// A request that the recorded program did not get.
#[derive(serde::Serialize)]
pub struct Refusal {
    /// Among all of the file's, from 1.
    pub number: u64,
    pub bytes: u64,
    pub stack: Stack,
    /// The latest allocation before it that has a call site, as a clue where it has none itself.
    pub previous: Option<Label>,
    /// The text of the error, which only a snapshot of ours has.
    pub message: Option<String>,
    pub verdict: Verdict,
}

#[derive(serde::Serialize)]
struct Listed {
    bytes: u64,
    lane: usize,
    pool: Option<String>,
    since: Option<String>,
    group: Option<u16>,
    stack: Stack,
}

#[derive(serde::Serialize)]
struct Group {
    label: Label,
    bytes: u64,
    count: usize,
}

impl Moment {
    pub fn new<'a>(
        stop: &Stop,
        requested: u64,
        blocks: impl Iterator<Item = &'a Block>,
        sites: &mut Sites,
    ) -> Self {
        let mut blocks: Vec<_> = blocks.collect();
        blocks.sort_by_key(|block| Reverse(block.bytes));
        let mut groups = groups_by_size(&blocks, sites);
        let group_count = groups.len();
        groups.truncate(stop.detail.rows);
        let mut moment = Self {
            occasion: stop.occasion,
            call: stop.call,
            place: None,
            refusal: None,
            requested,
            asleep: Vec::new(),
            count: blocks.len(),
            largest: Vec::new(),
            group_indices: groups.iter().map(|group| group.label.clone()).zip(0..).collect(),
            groups,
            group_count,
        };
        let listed = |block: &&Block| Listed {
            bytes: block.bytes,
            lane: block.lane,
            pool: block.pool.as_deref().map(Into::into),
            since: block.since.map(|place| place.to_string()),
            group: moment.owner(block, sites).group,
            stack: sites.stack(block.site.as_ref()),
        };
        moment.largest = blocks.iter().take(stop.detail.rows).map(listed).collect();
        moment
    }

    pub fn owner(&self, block: &Block, sites: &mut Sites) -> Owner {
        let group = self.group_indices.get(&sites.label(block.site.as_ref())).copied();
        Owner { bytes: block.bytes, group }
    }

    pub fn owners(&self, blocks: &Blocks, sites: &mut Sites) -> Owners {
        blocks.iter().map(|(&address, block)| (address, self.owner(block, sites))).collect()
    }
}

/// The requested bytes of each pool.
pub fn sums_by_pool<'a>(blocks: impl Iterator<Item = &'a Block>) -> Vec<(Option<String>, u64)> {
    let mut sums = BTreeMap::<_, u64>::new();
    blocks.for_each(|block| *sums.entry(block.pool.as_deref()).or_default() += block.bytes);
    sums.into_iter().map(|(pool, bytes)| (pool.map(Into::into), bytes)).collect()
}

fn groups_by_size(blocks: &[&Block], sites: &mut Sites) -> Vec<Group> {
    let mut sums = HashMap::<_, (u64, usize)>::new();
    for block in blocks {
        let (bytes, count) = sums.entry(sites.label(block.site.as_ref())).or_default();
        (*bytes, *count) = (*bytes + block.bytes, *count + 1);
    }
    let group = |(label, (bytes, count))| Group { label, bytes, count };
    let mut groups: Vec<_> = sums.into_iter().map(group).collect();
    groups.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.label.cmp(&b.label)));
    groups
}

/// Live blocks by their addresses.
pub type Blocks = BTreeMap<u64, Block>;
pub type Owners = HashMap<u64, Owner>;

/// Joins the pieces of each live block.
pub fn blocks_in(regions: &[Region], streams: &StreamLanes) -> Blocks {
    let mut blocks = Blocks::new();
    for region in regions {
        for span in region.spans.iter().filter(|span| span.state == State::Live) {
            let (lane, pool, site) = (streams.lane(span.stream), &region.pool, &span.site);
            let empty =
                || Block { bytes: 0, lane, pool: pool.clone(), site: site.clone(), since: None };
            blocks.entry(span.block).or_insert_with(empty).bytes += span.requested;
        }
    }
    blocks
}
