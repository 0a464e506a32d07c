//! A device's history, with the state that it started from.
//!
//! PyTorch keeps the history in a ring and the segments as they are at the end. So the start is
//! found by undoing the entries, from the last to the first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::parse::{Action, Entry, Parser, Segment};
use super::reserved::Reserved;
use crate::document::Value;
use crate::{Error, Note, Place, State};

pub(super) struct Step {
    pub entry: Entry,
    pub place: Place,
    /// The pool of the memory that the entry names.
    pub pool: Option<Arc<str>>,
}

pub(crate) struct History {
    pub(super) reserved_at_start: Reserved,
    /// The blocks that were live before the first entry come first, as allocations.
    pub(super) steps: Vec<Step>,
    pub(super) notes: Vec<Note>,
}

impl History {
    pub(super) fn new(
        parser: &mut Parser<'_>,
        segments: &[Segment],
        reserved_at_end: Reserved,
        entries: &[Value],
    ) -> Result<Self, Error> {
        let mut steps = Vec::new();
        for (index, &value) in entries.iter().enumerate() {
            let place = Place::Entry(index);
            let entry = parser.entry(value).map_err(|cause| cause.at(place))?;
            steps.extend(entry.map(|entry| Step { entry, place, pool: None }));
        }
        let mut notes = Vec::new();
        pair_frees(&mut steps, &mut notes);
        let reserved_at_start = undo_reservations(reserved_at_end, &mut steps)?;
        let mut first = earlier_blocks(segments, &steps, &mut notes);
        first.iter_mut().for_each(|step| step.pool = reserved_at_start.pool_of(&step.entry));
        if !first.is_empty() {
            let bytes = first.iter().fold(0, |sum, it| it.entry.size().saturating_add(sum));
            notes.insert(0, Note::LateStart { blocks: first.len(), bytes });
        }
        first.append(&mut steps);
        Ok(Self { reserved_at_start, steps: first, notes })
    }
}

/// A block ends for the program at `free_requested`. Either kind of free may be left out of a
/// history by `skip_actions`, and the other then stands for both.
fn pair_frees(steps: &mut Vec<Step>, notes: &mut Vec<Note>) {
    let has = |action| steps.iter().any(|step| step.entry.action == action);
    if has(Action::FreeRequested) && has(Action::FreeCompleted) {
        let is_held = |(at, step): &(usize, &Step)| {
            let next = steps.get(at + 1).map(|next| (next.entry.action, &next.entry.addresses));
            step.entry.action == Action::FreeRequested
                && next != Some((Action::FreeCompleted, &step.entry.addresses))
        };
        let blocks = steps.iter().enumerate().filter(is_held).count();
        notes.extend((blocks > 0).then_some(Note::HeldForOtherStreams { blocks }));
        return;
    }
    let both = |mut step: Step| {
        let is_free = matches!(step.entry.action, Action::FreeRequested | Action::FreeCompleted);
        let completed = is_free.then(|| {
            step.entry.action = Action::FreeRequested;
            let entry = Entry { action: Action::FreeCompleted, ..step.entry.clone() };
            Step { entry, place: step.place, pool: None }
        });
        std::iter::once(step).chain(completed)
    };
    *steps = std::mem::take(steps).into_iter().flat_map(both).collect();
}

/// Gives each step its pool on the way, since only the segments name pools.
fn undo_reservations(mut reserved: Reserved, steps: &mut [Step]) -> Result<Reserved, Error> {
    for Step { entry, place, pool } in steps.iter_mut().rev() {
        *pool = reserved.pool_of(entry);
        match entry.action {
            Action::Reserve { .. } => reserved.remove(&entry.addresses),
            Action::Release { is_expandable } => {
                reserved.add(&entry.addresses, entry.stream, None, is_expandable)
            }
            _ => Ok(()),
        }
        .map_err(|cause| cause.at(*place))?;
    }
    Ok(reserved)
}

/// The blocks whose first entry is a free, and those that are live at the end and have none.
fn earlier_blocks(segments: &[Segment], steps: &[Step], notes: &mut Vec<Note>) -> Vec<Step> {
    let (mut earlier, mut is_live) = (BTreeMap::new(), HashMap::new());
    for Step { entry, .. } in steps {
        if matches!(entry.action, Action::Alloc | Action::FreeRequested) {
            let (address, allocates) = (entry.addresses.start, entry.action == Action::Alloc);
            if is_live.insert(address, allocates).is_none() && !allocates {
                earlier.insert(address, Entry { action: Action::Alloc, ..entry.clone() });
            }
        }
    }
    let mut disputed = 0;
    for Segment { region, stream, .. } in segments {
        for span in region.spans.iter().filter(|span| span.state == State::Live) {
            match is_live.remove(&span.block) {
                Some(is_live) => disputed += usize::from(!is_live),
                None => {
                    let (addresses, site) =
                        (span.block..span.block + span.requested, span.site.clone());
                    let entry = Entry {
                        action: Action::Alloc,
                        addresses,
                        stream: *stream,
                        site,
                        device_free: None,
                    };
                    earlier.insert(span.block, entry);
                }
            }
        }
    }
    let blocks = disputed + is_live.values().filter(|&&is_live| is_live).count();
    notes.extend((blocks > 0).then_some(Note::NotInSegments { blocks }));
    earlier.into_values().map(|entry| Step { entry, place: Place::Start, pool: None }).collect()
}
