//! PyTorch's memory snapshots.

mod cursor;
mod history;
mod parse;
mod reserved;
mod skipped;

use std::collections::BTreeSet;

use crate::document::{Document, Value};
use crate::{Cause, Error, Format, Note, Place, Refusal, Region, Still};
pub(crate) use cursor::Cursor;
pub use cursor::Original;
pub(crate) use history::History;
use history::Step;
use parse::{Action, Parser};
use reserved::Reserved;

/// What a snapshot holds of one device.
pub(crate) enum Recorded {
    History(Box<Cursor>),
    Still(Still),
}

pub(crate) fn read(document: &Document, device: Option<u64>) -> Result<Recorded, Error> {
    let (segments, histories) = top_level(document)?;
    let mut parser = Parser::new(document);
    let segment = |(index, &value)| {
        parser.segment(value).map_err(|cause: Cause| cause.at(Place::Segment(index)))
    };
    let mut segments: Vec<_> =
        segments.iter().enumerate().map(segment).collect::<Result<_, _>>()?;
    let history = |&value| document.list(value, "device_traces");
    let histories: Vec<_> = histories.iter().map(history).collect::<Result<_, _>>()?;

    let with_history = (0..).zip(&histories).filter(|(_, entries)| !entries.is_empty());
    let with_history = with_history.map(|(device, _)| device).collect();
    let device = choose(device, with_history, segments.iter().map(|it| it.device).collect())?;
    segments.retain(|segment| segment.device == device);
    let reserved = Reserved::of(&segments)?;
    let entries = histories.get(device as usize).copied().unwrap_or_default();
    let mut history = History::new(&mut parser, &segments, reserved, entries)?;
    let asleep = segments.iter().filter(|it| it.is_asleep);
    let bytes = asleep.map(|it| it.addresses.end - it.addresses.start).sum();
    history.notes.extend((bytes > 0).then_some(Note::Asleep { bytes }));
    let spilled_bytes = segments.iter().filter(|it| !it.is_asleep).map(|it| it.spilled_bytes).sum();
    history.notes.extend((spilled_bytes > 0).then_some(Note::Spilled { bytes: spilled_bytes }));
    let recorded = || history.steps.iter().filter(|step| step.place != Place::Start);
    if recorded().any(|step| step.entry.action != Action::Refused) {
        return Ok(Recorded::History(Box::new(Cursor::new(history.into()))));
    }
    let refusal = recorded().next_back().map(|Step { entry, .. }| Refusal {
        bytes: entry.size(),
        device_free: entry.device_free,
        site: entry.site.clone(),
        message: vramp_message(document),
    });
    let (asleep, awake): (Vec<_>, Vec<_>) = segments.into_iter().partition(|it| it.is_asleep);
    let [sleeping, regions] =
        [asleep, awake].map(|it| Vec::from_iter(it.into_iter().map(|it| it.region)));
    let requested_bytes = regions.iter().map(Region::requested_bytes).sum();
    Ok(Recorded::Still(Still {
        format: Format::Torch,
        regions,
        sleeping,
        spilled_bytes,
        requested_bytes,
        refusal,
    }))
}

/// vramp's own words on the refusal, which `python -m vramp --report` adds to its snapshots.
fn vramp_message(document: &Document) -> Option<String> {
    Some(document.dict(document.root, "").ok()?.text("vramp_message").ok()?.to_string())
}

/// The segments, and the history of each device.
fn top_level(document: &Document) -> Result<(&[Value], &[Value]), Cause> {
    // This is what `torch.cuda.memory_snapshot()` returns.
    if let Ok(segments) = document.list(document.root, "segments") {
        let first = segments.first().and_then(|&first| document.dict(first, "segments").ok());
        let is_segment = first.is_some_and(|first| first.get("blocks").is_some());
        return if is_segment { Ok((segments, &[])) } else { Err(Cause::NotASnapshot) };
    }
    let root = document.dict(document.root, "").ok().filter(|it| it.get("segments").is_some());
    let root = root.ok_or(Cause::NotASnapshot)?;
    let histories = root.get("device_traces").map_or(Ok(&[][..]), |_| root.list("device_traces"));
    Ok((root.list("segments")?, histories?))
}

fn choose(
    wanted: Option<u64>,
    with_history: BTreeSet<u64>,
    with_memory: BTreeSet<u64>,
) -> Result<u64, Cause> {
    let present: Vec<_> = with_history.union(&with_memory).copied().collect();
    let likely = Vec::from_iter(if with_history.is_empty() { with_memory } else { with_history });
    match (wanted, &likely[..]) {
        (Some(wanted), _) if present.contains(&wanted) => Ok(wanted),
        (Some(wanted), _) => Err(Cause::NoSuchDevice { wanted, present }),
        (None, []) => Ok(0),
        (None, &[device]) => Ok(device),
        (None, _) => Err(Cause::SeveralDevices(likely)),
    }
}
