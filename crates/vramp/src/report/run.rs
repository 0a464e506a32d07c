//! The passes through a file's calls that a report needs: one as recorded, and one for each strategy.

use vramp_trace::Still;

use super::lanes::Lanes;
use super::map::Map;
use super::moment::Owners;
use super::recorded::Recorded;
use super::timeline::Scale;
use super::{Report, View, plan};
use crate::compare::{Comparison, Replays};
use crate::failure::Failure;
use crate::input::{Input, Purpose};
use crate::player::Player;
use crate::settings::Settings;
use crate::survey::Survey;
use crate::verdict::Verdict;

pub fn report(input: &Input, survey: &Survey, settings: &Settings) -> Result<Report, Failure> {
    let (lanes, scale) = (Lanes::new(&survey.stream_ids, &survey.stream_peaks), Scale::new(survey));
    let stops = plan::stops(survey);
    let verdicts = Verdict::of_each(&survey.refusals.kept, input, survey, settings)?;
    let mut comparison = Comparison::new(survey, settings, verdicts.last().cloned())?;
    let Recorded { timeline, moments, owners, original, sites } =
        Recorded::read(input.pass(Purpose::Reading)?, survey, &lanes, &stops, verdicts)?;
    let replays = Replays { input, survey, settings };
    let replayed = replays.each(&comparison, |strategy| {
        let mut view = View::empty(strategy.to_string());
        let mut stops = stops.iter().zip(&owners).peekable();
        // Before the first call, a replay holds nothing.
        while stops.next_if(|(stop, _)| stop.call == 0).is_some() {
            view.maps.push(Map::default());
        }
        let watch = |player: &Player| {
            let calls = player.calls_done();
            scale.note(&mut view.reserved, calls, player.reserved(), u64::max);
            let is_stop = stops.peek().is_some_and(|(stop, _)| stop.call == calls);
            if !is_stop && !scale.looks_after(calls) {
                return Ok(());
            }
            let Still { regions, spilled_bytes, .. } = player.still()?;
            let streams = lanes.by_ids(player.stream_handles());
            view.held.push(scale.held(calls, &regions, &streams));
            while let Some((stop, by_slot)) = stops.next_if(|(stop, _)| stop.call == calls) {
                let placed = |(slot, address): (usize, _)| Some((address, (*by_slot.get(slot)?)?));
                let owners: Owners = player.addresses().filter_map(placed).collect();
                let requested = owners.values().map(|owner| owner.bytes).sum();
                let map = Map::new(&regions, requested, &owners, &streams, stop.detail);
                view.maps.push(map.with_spilled(spilled_bytes));
            }
            Ok(())
        };
        Ok((replays.one(strategy, watch)?, view))
    })?;
    let mut views = Vec::from_iter(original);
    for (outcome, view) in replayed {
        comparison.add(&outcome);
        views.push(view);
    }
    Ok(Report {
        file: input.name(),
        format: survey.format.to_string(),
        lanes: lanes.names,
        frames: sites.frames,
        comparison: Some(comparison),
        timeline: Some(timeline),
        refusals: survey.refusals.count,
        moments,
        views,
    })
}
