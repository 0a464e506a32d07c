//! The report on a snapshot with no history.

use vramp_trace::Still;

use super::lanes::Lanes;
use super::map::Map;
use super::moment::{Moment, Refusal, blocks_in, sums_by_pool};
use super::plan::Stop;
use super::sites::Sites;
use super::{Report, View};
use crate::verdict::Verdict;

pub fn report(file: String, still: &Still) -> Report {
    let (lanes, streams) = Lanes::of_regions(&still.regions);
    let (blocks, mut sites) = (blocks_in(&still.regions, &streams), Sites::default());
    let (stop, requested) = (Stop::SNAPSHOT, still.requested_bytes);
    let mut moment = Moment::new(&stop, requested, blocks.values(), &mut sites);
    moment.asleep = sums_by_pool(blocks_in(&still.sleeping, &streams).values());
    moment.refusal = still.refusal.as_ref().map(|refusal| Refusal {
        number: 1,
        bytes: refusal.bytes,
        stack: sites.stack(refusal.site.as_ref()),
        previous: None,
        message: refusal.message.clone(),
        verdict: Verdict::of_still(still, refusal),
    });
    let owners = moment.owners(&blocks, &mut sites);
    let map = Map::new(&still.regions, requested, &owners, &streams, stop.detail)
        .with_spilled(still.spilled_bytes);
    let name = if still.is_of_vramp() { "vramp" } else { "PyTorch" };
    Report {
        file,
        format: still.format.to_string(),
        lanes: lanes.names,
        frames: sites.frames,
        comparison: None,
        timeline: None,
        refusals: still.refusal.is_some().into(),
        moments: vec![moment],
        views: vec![View { maps: vec![map], ..View::empty(name.into()) }],
    }
}
