//! Why the recorded program was refused a request, and what would help.

mod cause;
mod own;
mod retry;
mod words;

use vramp_snapshot::shortage::Shortage;
use vramp_trace::{Reader, Region, Still};

use crate::failure::Failure;
use crate::input::{Input, Purpose};
use crate::settings::Settings;
use crate::survey::{Refusal, Survey};
use cause::{Cause, Facts, Memory};
use retry::{Retrier, Retry};

#[derive(Clone, serde::Serialize)]
pub struct Verdict {
    live_bytes: u64,
    /// The memory that the program is known to have had, or else the replay's limit.
    room_bytes: Option<u64>,
    /// By how much the live blocks and the request exceed that.
    missing_bytes: Option<u64>,
    /// Whether vramp grants the request in that room.
    would_fit: Option<bool>,
    cause: Cause,
    /// The cause in a few words.
    pub title: &'static str,
    pub reason: String,
    pub advice: String,
}

impl Verdict {
    /// One for each of `refusals`, which are in the file's order. The last is retried first.
    pub fn of_each(
        refusals: &[Refusal],
        input: &Input,
        survey: &Survey,
        settings: &Settings,
    ) -> Result<Vec<Self>, Failure> {
        if refusals.is_empty() {
            return Ok(Vec::new());
        }
        let (facts, limit) = (gather(refusals, input, survey)?, settings.limit()?);
        let mut retrier = Retrier::new(input, survey, settings);
        let mut verdicts = Vec::new();
        for (refusal, facts) in refusals.iter().zip(&facts).rev() {
            // Where vramp itself refused, a retry tells something only under another limit that the
            // device had room for. It has no spill, so it cannot follow a program that had.
            let room = match refusal.shortage {
                Some(shortage) => limit.filter(|&it| {
                    it != shortage.room() && it <= shortage.on_device() && shortage.spilled == 0
                }),
                None => known_room(facts).or(limit),
            };
            let retry = match room {
                Some(room) => retrier.retry(refusal, facts, room)?,
                None => Retry::Impossible,
            };
            verdicts.push(match refusal.shortage {
                Some(shortage) => Self::of_own(shortage, facts, room.map(|room| (room, retry))),
                None => Self::new(facts, room, retry),
            });
        }
        verdicts.reverse();
        Ok(verdicts)
    }

    /// For the refusal in a snapshot with no history, which cannot be retried.
    pub fn of_still(still: &Still, refusal: &vramp_trace::Refusal) -> Self {
        let memory = refusal.device_free.map(|free| Memory::new(&still.regions, free, None));
        let (bytes, live) = (refusal.bytes, still.requested_bytes);
        let facts = Facts { bytes, live, memory, ..Facts::default() };
        let advice = words::advice_without_history(&facts, still.is_of_vramp());
        Self { advice, ..Self::new(&facts, known_room(&facts), Retry::Impossible) }
    }

    /// For a refusal by vramp, and how it went if it was `retried` under another limit.
    fn of_own(shortage: Shortage, facts: &Facts, retried: Option<(u64, Retry)>) -> Self {
        let shortage = own::with_all_live(shortage, facts.live);
        let (cause, mut advice) = shortage.verdict(facts.bytes);
        // What had spilled took no room, and the cause is not for these figures to tell.
        let live = facts.live.saturating_sub(shortage.spilled);
        let (room, retry) = retried.unwrap_or((shortage.room(), Retry::Refused));
        let figures = Self::new(&Facts { live, device_total: None, ..*facts }, Some(room), retry);
        if retried.is_some() {
            advice = format!("{advice} {}", figures.advice);
        }
        let reason = own::reason(&shortage, facts.device_total);
        Self {
            cause: own::cause(cause),
            title: cause.title(),
            reason,
            advice,
            live_bytes: facts.live,
            ..figures
        }
    }

    fn new(facts: &Facts, room: Option<u64>, retry: Retry) -> Self {
        Self {
            live_bytes: facts.live,
            room_bytes: room,
            missing_bytes: room.map(|room| facts.missing_in(room)),
            would_fit: match retry {
                Retry::Granted | Retry::GrantedUnlessCapped => Some(true),
                Retry::Refused => Some(false),
                Retry::GrantedAfterLateStart | Retry::Skipped | Retry::Impossible => None,
            },
            cause: facts.cause(),
            title: words::title(facts),
            reason: words::reason(facts),
            advice: words::advice(facts, room, retry),
        }
    }
}

/// The memory in which it is fair to retry a request, as far as the file shows it.
fn known_room(facts: &Facts) -> Option<u64> {
    match (facts.cause(), facts.memory) {
        // The limit would bind vramp too. It is not recorded, but allowed what was reserved.
        (Cause::Limit, Some(memory)) => Some(memory.reserved),
        (_, Some(memory)) => Some(memory.total()),
        (Cause::TooMuchLive, None) => facts.device_total,
        // Other programs or a limit may have left it less than the whole GPU.
        (_, None) => None,
    }
}

/// Goes through a snapshot's history again, to see the recorded layout at each refusal. No other
/// file has one.
fn gather(refusals: &[Refusal], input: &Input, survey: &Survey) -> Result<Vec<Facts>, Failure> {
    let device_total = survey.device_memory;
    let surveyed =
        |&Refusal { bytes, live, .. }| Facts { bytes, live, device_total, ..Facts::default() };
    let mut all = Vec::from_iter(refusals.iter().map(surveyed));
    if survey.original.is_none() {
        return Ok(all);
    }
    let (mut pass, mut calls) = (input.pass(Purpose::Reading)?, 0);
    for (refusal, facts) in refusals.iter().zip(&mut all) {
        while calls < refusal.call && pass.next()?.is_some() {
            calls += 1;
        }
        facts.is_in_private_pool = pass.reader.original_pool().is_some();
        facts.memory = recorded_memory(&pass.reader, refusal.live);
    }
    Ok(all)
}

/// For the refusal that `reader` last returned, at which `live` bytes were live.
fn recorded_memory(reader: &Reader<'_>, live: u64) -> Option<Memory> {
    let (device_free, regions) = (reader.original()?.free_at_refusal?, reader.original_layout()?);
    // A layout that lacks some live blocks, as it does those that vramp stitched, shows false holes.
    let is_whole = regions.iter().map(Region::requested_bytes).sum::<u64>() == live;
    is_whole.then(|| Memory::new(&regions, device_free, reader.original_pool()))
}
