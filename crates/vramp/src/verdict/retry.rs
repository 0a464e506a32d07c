//! Trying a refused request again under vramp, on the simulator.

use device_cache::Strategy;

use super::cause::{Cause, Facts};
use crate::failure::Failure;
use crate::gpu::{Backend, Gpu, Simulation, USUAL_CAPACITY};
use crate::input::{Input, Purpose};
use crate::player::{self, Checks, Player};
use crate::settings::Settings;
use crate::survey::{Refusal, Survey};

/// Each retry replays the file from its start, since a failed attempt would empty the cache for the
/// next. After the first refusal, the others may have this many calls before them in all.
const SPARE_CALLS: u64 = 500_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    Granted,
    /// Granted with memory that the device had free, which a memory fraction might have forbidden.
    GrantedUnlessCapped,
    /// Granted, but the replay packs the blocks from before the history, and so lacks their holes.
    GrantedAfterLateStart,
    Refused,
    /// `SPARE_CALLS` ran out.
    Skipped,
    /// The file lacks what a replay would need to answer.
    Impossible,
}

pub struct Retrier<'a> {
    input: &'a Input,
    survey: &'a Survey,
    settings: &'a Settings,
    /// `None` before the first retry.
    spare_calls: Option<u64>,
}

impl<'a> Retrier<'a> {
    pub fn new(input: &'a Input, survey: &'a Survey, settings: &'a Settings) -> Self {
        Self { input, survey, settings, spare_calls: None }
    }

    /// Tries `refusal` again within `room`. It errs on the side of promising nothing.
    pub fn retry(&mut self, refusal: &Refusal, facts: &Facts, room: u64) -> Result<Retry, Failure> {
        if facts.missing_in(room) > 0 {
            return Ok(Retry::Refused);
        }
        if !can_simulate(facts) {
            return Ok(Retry::Impossible);
        }
        match self.spare_calls.map_or(Some(SPARE_CALLS), |spare| spare.checked_sub(refusal.call)) {
            None => return Ok(Retry::Skipped),
            spare => self.spare_calls = spare,
        }
        // A replay holds back no freed block, and takes idle memory from private pools in a shortage.
        // A real run could use neither, so the retry asks for those bytes too.
        let unusable = facts.memory.map_or(0, |it| it.idle.pending + it.kept_by_pools);
        let grants = |room| self.grants(refusal, facts.bytes.saturating_add(unusable), room);
        let reserved = facts.memory.map_or(room, |memory| memory.reserved);
        Ok(match grants(room)? {
            false if unusable > 0 => Retry::Impossible,
            false => Retry::Refused,
            true if self.survey.starts_late => Retry::GrantedAfterLateStart,
            true if reserved < room && !grants(reserved)? => Retry::GrantedUnlessCapped,
            true => Retry::Granted,
        })
    }

    /// Whether vramp grants all calls before `refusal` within `room`, and then `bytes`.
    fn grants(&self, refusal: &Refusal, bytes: u64, room: u64) -> Result<bool, Failure> {
        let Refusal { call, stream, live, .. } = *refusal;
        if live.saturating_add(bytes) > room {
            return Ok(false);
        }
        let limit = room.try_into().unwrap_or(usize::MAX);
        let capacity = Some(limit.saturating_add(USUAL_CAPACITY));
        let gpu = Gpu::open(Some(Backend::Sim), Simulation { lag: self.settings.lag(), capacity })?;
        let mut is_granted = false;
        let watch = |player: &Player| {
            is_granted = player.calls_done() == call && player.could_alloc(stream, bytes);
            Ok(())
        };
        let config = self
            .settings
            .config_for(self.survey.format)?
            .strategy(Strategy::Paged)
            .limit(limit)
            .spill(0);
        let mut pass = self.input.pass(Purpose::Replaying)?.up_to(call);
        let outcome = player::replay(&mut pass, &gpu, config, Checks::usual(&gpu), watch)?;
        Ok(is_granted && outcome.refusals == 0)
    }
}

/// A replay cannot say when a pending free would complete or what a private pool must keep, and it
/// asks the general pool. Unlike a real driver, the simulator hands out the very last MiB of a device.
fn can_simulate(facts: &Facts) -> bool {
    let cause = facts.cause();
    !facts.is_in_private_pool
        && !matches!(cause, Cause::PendingFrees | Cause::KeptByPools | Cause::TooMuchLive)
}
