//! The passes through a file's calls that a report needs: one as recorded, and one for each strategy.

use vramp_trace::{Op, Reader, Region};

use super::lanes::Lanes;
use super::map::Map;
use super::moment::{Block, Blocks, Moment, blocks_in};
use super::sites::Stack;
use super::timeline::{Scale, Timeline};
use super::{Refusal, Report, View};
use crate::compare::{self, Comparison};
use crate::failure::Failure;
use crate::input::{Input, Pass};
use crate::output::size;
use crate::player::Player;
use crate::settings::Settings;
use crate::survey::Survey;

const LISTED_REFUSALS: usize = 20;

pub fn report(input: &mut Input, survey: &Survey, settings: &Settings) -> Result<Report, Failure> {
    let (lanes, scale) = (Lanes::new(&survey.stream_ids, &survey.stream_peaks), Scale::new(survey));
    let mut comparison = Comparison::new(input, survey, settings)?;
    let Recorded { timeline, blocks, moment, original, refusals } =
        Recorded::read(input.pass("measuring")?.up_to(survey.calls), survey, &lanes, scale)?;
    let mut views = Vec::from_iter(original);
    for strategy in comparison.strategies() {
        let mut view = View::empty(strategy.to_string());
        let watch = |player: &Player| {
            let calls = player.calls_done();
            scale.note(&mut view.reserved, calls, player.reserved(), u64::max);
            if scale.looks_after(calls) {
                let (still, streams) = (player.still()?, lanes.by_ids(player.stream_handles()));
                view.held.push(scale.held(calls, &still.regions, &streams));
                if calls == survey.peak_call {
                    let placed = |(slot, at): (usize, _)| Some((at, blocks.get(slot)?.clone()?));
                    let blocks: Blocks = player.addresses().filter_map(placed).collect();
                    let requested = blocks.values().map(|block| block.bytes).sum();
                    view.map = Map::new(&still.regions, requested, &blocks, &streams, &moment);
                }
            }
            Ok(())
        };
        comparison.add(&compare::replay(input, survey, settings, strategy, watch)?);
        views.push(view);
    }
    Ok(Report {
        file: input.name(),
        format: survey.format.to_string(),
        lanes: lanes.names,
        comparison: Some(comparison),
        timeline: Some(timeline),
        moment,
        views,
        refusals,
    })
}

/// What the file itself says.
struct Recorded {
    timeline: Timeline,
    /// Those live at the peak, by slot.
    blocks: Vec<Option<Block>>,
    moment: Moment,
    original: Option<View>,
    refusals: Vec<Refusal>,
}

impl Recorded {
    fn read(mut pass: Pass, survey: &Survey, lanes: &Lanes, scale: Scale) -> Result<Self, Failure> {
        let mut by_lane = vec![0; lanes.names.len()];
        let mut this = Self {
            timeline: Timeline::new(scale, by_lane.len()),
            blocks: vec![None; survey.most_blocks],
            moment: Moment::new(None, 0, std::iter::empty()),
            original: survey.original.map(|_| View::empty("PyTorch".into())),
            refusals: Vec::new(),
        };
        let (streams, mut calls) = (lanes.by_ids(survey.stream_ids.iter().copied()), 0);
        while let Some(op) = pass.next()? {
            let (reader, is_before_peak) = (&pass.reader, calls < survey.peak_call);
            calls += 1;
            match op {
                Op::Alloc { slot, bytes, stream, pool, .. } => {
                    let lane = lanes.of_stream[stream];
                    by_lane[lane] += bytes;
                    if is_before_peak {
                        let (pool, site) = (reader.pool_name(pool).map(Into::into), reader.site());
                        let since = Some(reader.place());
                        this.blocks[slot] = Some(Block { bytes, lane, pool, site, since });
                    }
                }
                Op::Free { slot, bytes, stream, .. } => {
                    by_lane[lanes.of_stream[stream]] -= bytes;
                    this.blocks[slot].take_if(|_| is_before_peak);
                }
                Op::Refused { bytes, .. } if this.refusals.len() < LISTED_REFUSALS => {
                    this.refusals.push(refusal(reader, calls, bytes, by_lane.iter().sum()));
                }
                _ => {}
            }
            this.timeline.note(scale, calls, &by_lane);
            if calls == survey.peak_call {
                let (when, blocks) = (Some((calls, reader.place())), this.blocks.iter().flatten());
                this.moment = Moment::new(when, survey.peak_requested, blocks);
            }
            if let Some((view, original)) = this.original.as_mut().zip(reader.original()) {
                scale.note(&mut view.reserved, calls, original.reserved_bytes, u64::max);
                let layout = scale.looks_after(calls).then(|| reader.original_layout()).flatten();
                view.held.extend(layout.iter().map(|it| scale.held(calls, it, &streams)));
                if let Some(regions) = layout.filter(|_| calls == survey.peak_call) {
                    let (blocks, requested) = (blocks_in(&regions, &streams), requested(&regions));
                    view.map = Map::new(&regions, requested, &blocks, &streams, &this.moment);
                }
            }
        }
        Ok(this)
    }
}

fn requested(regions: &[Region]) -> u64 {
    regions.iter().flat_map(|region| &region.spans).map(|span| span.requested).sum()
}

fn refusal(reader: &Reader<'_>, call: u64, bytes: u64, requested: u64) -> Refusal {
    let reserved = reader.original().map(|it| format!(" and {} reserved", size(it.reserved_bytes)));
    let (place, live, reserved) = (reader.place(), size(requested), reserved.unwrap_or_default());
    Refusal {
        bytes,
        call: Some(call),
        circumstances: format!("at {place}, with {live} live{reserved}"),
        stack: Stack::new(reader.site().as_ref()),
    }
}

impl View {
    fn empty(name: String) -> Self {
        Self { name, reserved: Vec::new(), held: Vec::new(), map: Map::default() }
    }
}
