//! The blocks that are live at the moment which the page looks at.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use vramp_trace::{Place, Region, Site, State};

use super::lanes::StreamLanes;
use super::sites::{Label, Stack};

const LISTED_BLOCKS: usize = 100;
const LISTED_GROUPS: usize = 100;

#[derive(Clone)]
pub struct Block {
    pub bytes: u64,
    pub lane: usize,
    pub pool: Option<Arc<str>>,
    pub site: Option<Site>,
    pub since: Option<Place>,
}

#[derive(serde::Serialize)]
pub struct Moment {
    /// How many calls are done, and where the last stands in the file.
    when: Option<(u64, String)>,
    requested: u64,
    count: usize,
    largest: Vec<Listed>,
    /// By call site, the largest first.
    groups: Vec<Group>,
    #[serde(skip)]
    group_indices: HashMap<Label, usize>,
}

#[derive(serde::Serialize)]
struct Listed {
    bytes: u64,
    lane: usize,
    pool: Option<String>,
    since: Option<String>,
    group: Option<usize>,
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
        when: Option<(u64, Place)>,
        requested: u64,
        blocks: impl Iterator<Item = &'a Block>,
    ) -> Self {
        let mut blocks: Vec<_> = blocks.collect();
        blocks.sort_by_key(|block| Reverse(block.bytes));
        let groups = largest_groups(&blocks);
        let mut moment = Self {
            when: when.map(|(call, place)| (call, place.to_string())),
            requested,
            count: blocks.len(),
            largest: Vec::new(),
            group_indices: groups.iter().map(|group| group.label.clone()).zip(0..).collect(),
            groups,
        };
        let listed = |block: &&Block| Listed {
            bytes: block.bytes,
            lane: block.lane,
            pool: block.pool.as_deref().map(Into::into),
            since: block.since.map(|place| place.to_string()),
            group: moment.group_of(block),
            stack: Stack::new(block.site.as_ref()),
        };
        moment.largest = blocks.iter().take(LISTED_BLOCKS).map(listed).collect();
        moment
    }

    pub fn group_of(&self, block: &Block) -> Option<usize> {
        self.group_indices.get(&Label::new(block.site.as_ref())).copied()
    }
}

fn largest_groups(blocks: &[&Block]) -> Vec<Group> {
    let mut sums = HashMap::<_, (u64, usize)>::new();
    for block in blocks {
        let (bytes, count) = sums.entry(Label::new(block.site.as_ref())).or_default();
        (*bytes, *count) = (*bytes + block.bytes, *count + 1);
    }
    let group = |(label, (bytes, count))| Group { label, bytes, count };
    let mut groups: Vec<_> = sums.into_iter().map(group).collect();
    groups.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.label.cmp(&b.label)));
    groups.truncate(LISTED_GROUPS);
    groups
}

/// Live blocks by their addresses.
pub type Blocks = BTreeMap<u64, Block>;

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
