//! The pass through a file that notes what the file itself says, with no replay.

use std::collections::HashSet;
use std::iter::Zip;
use std::{slice, vec};

use vramp_trace::{Op, Reader, Site};

use super::View;
use super::lanes::{Lanes, StreamLanes};
use super::map::Map;
use super::moment::{Block, Moment, Owner, Refusal, blocks_in, sums_by_pool};
use super::plan::{Occasion, Stop};
use super::sites::Sites;
use super::timeline::{Scale, Timeline};
use crate::failure::Failure;
use crate::input::Pass;
use crate::survey::{self, Survey};
use crate::verdict::Verdict;

pub struct Recorded {
    pub timeline: Timeline,
    /// One for each stop.
    pub moments: Vec<Moment>,
    /// For each stop, the live blocks by slot.
    pub owners: Vec<Vec<Option<Owner>>>,
    /// PyTorch's own memory.
    pub original: Option<View>,
    pub sites: Sites,
}

/// The state of the pass.
struct Recorder<'a> {
    recorded: Recorded,
    lanes: &'a Lanes,
    streams: StreamLanes,
    scale: Scale,
    /// By slot.
    blocks: Vec<Option<Block>>,
    /// The bytes of the live blocks that are awake, and of those that sleep.
    awake_by_lane: Vec<u64>,
    asleep: u64,
    latest_site: Option<Site>,
    /// Those still to come.
    refusals: Zip<slice::Iter<'a, survey::Refusal>, vec::IntoIter<Verdict>>,
}

impl Recorded {
    /// `verdicts` are those of the refusals that the survey kept.
    pub fn read(
        pass: Pass,
        survey: &Survey,
        lanes: &Lanes,
        stops: &[Stop],
        verdicts: Vec<Verdict>,
    ) -> Result<Self, Failure> {
        let scale = Scale::new(survey);
        let mut recorder = Recorder {
            recorded: Self {
                timeline: Timeline::new(scale, lanes.names.len()),
                moments: Vec::new(),
                owners: Vec::new(),
                original: survey.original.map(|_| View::empty("PyTorch".into())),
                sites: Sites::default(),
            },
            lanes,
            streams: lanes.by_ids(survey.stream_ids.iter().copied()),
            scale,
            blocks: vec![None; survey.most_blocks],
            awake_by_lane: vec![0; lanes.names.len()],
            asleep: 0,
            latest_site: None,
            refusals: survey.refusals.kept.iter().zip(verdicts),
        };
        // A history is read to its very end, where frees may complete and segments be released
        // after the last call. Any other file may have grown since the survey.
        let mut pass = if survey.original.is_some() { pass } else { pass.up_to(survey.calls) };
        let mut calls = 0;
        for stop in stops {
            while (calls < stop.call || stop.occasion == Occasion::End)
                && let Some(op) = pass.next()?
            {
                calls += 1;
                recorder.follow(op, &pass.reader, calls);
            }
            recorder.look(stop, &pass.reader);
        }
        Ok(recorder.recorded)
    }
}

impl Recorder<'_> {
    fn follow(&mut self, op: Op, reader: &Reader<'_>, calls: u64) {
        match op {
            Op::Alloc { slot, bytes, stream, pool, .. } => {
                let (lane, site) = (self.lanes.of_stream[stream], reader.site());
                self.awake_by_lane[lane] += bytes;
                if site.is_some() {
                    self.latest_site.clone_from(&site);
                }
                let (pool, since) = (reader.pool_name(pool).map(Into::into), Some(reader.place()));
                self.blocks[slot] = Some(Block { bytes, lane, pool, site, since });
            }
            Op::Free { slot, bytes, stream, .. } => {
                let was_awake = reader.sleeping_bytes() == self.asleep;
                if was_awake {
                    self.awake_by_lane[self.lanes.of_stream[stream]] -= bytes;
                }
                self.blocks[slot] = None;
            }
            Op::Sleep { .. } => self.switch(reader, |awake, bytes| awake - bytes),
            Op::Wake { .. } => self.switch(reader, |awake, bytes| awake + bytes),
            _ => {}
        }
        let scale = self.scale;
        self.asleep = reader.sleeping_bytes();
        self.recorded.timeline.note(scale, calls, &self.awake_by_lane, self.asleep);
        if let Some((view, original)) = self.recorded.original.as_mut().zip(reader.original()) {
            scale.note(&mut view.reserved, calls, original.reserved_bytes, u64::max);
            let layout = scale.looks_after(calls).then(|| reader.original_layout()).flatten();
            view.held.extend(layout.map(|regions| scale.held(calls, &regions, &self.streams)));
        }
    }

    /// Applies `change` to the awake bytes of a lane, for each block that has just slept or woken.
    fn switch(&mut self, reader: &Reader<'_>, change: fn(u64, u64) -> u64) {
        for block in reader.switched_slots().iter().filter_map(|&slot| self.blocks[slot].as_ref()) {
            self.awake_by_lane[block.lane] = change(self.awake_by_lane[block.lane], block.bytes);
        }
    }

    fn look(&mut self, stop: &Stop, reader: &Reader<'_>) {
        let Recorded { moments, owners, original, sites, .. } = &mut self.recorded;
        let asleep = HashSet::<_>::from_iter(reader.sleeping_slots());
        let blocks = |is_asleep| {
            let chosen = self
                .blocks
                .iter()
                .enumerate()
                .filter(|(slot, _)| asleep.contains(slot) == is_asleep);
            Vec::from_iter(chosen.filter_map(|(_, block)| block.as_ref()))
        };
        let awake = blocks(false);
        let mut moment =
            Moment::new(stop, awake.iter().map(|it| it.bytes).sum(), awake.into_iter(), sites);
        moment.asleep = sums_by_pool(blocks(true).into_iter());
        moment.place = (stop.call > 0).then(|| reader.place().to_string());
        if stop.occasion == Occasion::Refusal {
            moment.refusal = self.refusals.next().map(|(refusal, verdict)| Refusal {
                number: refusal.number,
                bytes: refusal.bytes,
                stack: sites.stack(reader.site().as_ref()),
                previous: self.latest_site.as_ref().map(|site| sites.label(Some(site))),
                message: None,
                verdict,
            });
        }
        if let Some((view, regions)) = original.as_mut().zip(reader.original_layout()) {
            let owners = moment.owners(&blocks_in(&regions, &self.streams), sites);
            let requested = owners.values().map(|owner| owner.bytes).sum();
            view.maps.push(Map::new(&regions, requested, &owners, &self.streams, stop.detail));
        }
        let owner = |(slot, block): (usize, &Option<Block>)| {
            Some(moment.owner(block.as_ref().filter(|_| !asleep.contains(&slot))?, sites))
        };
        owners.push(self.blocks.iter().enumerate().map(owner).collect());
        moments.push(moment);
    }
}
