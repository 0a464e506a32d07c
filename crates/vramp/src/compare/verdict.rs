//! Whether vramp would have granted the last request that the recorded program was refused.

use std::fmt;

use crate::failure::Failure;
use crate::gpu::{Backend, Gpu, Simulation, USUAL_CAPACITY};
use crate::input::Input;
use crate::output::{counted, size};
use crate::player::{self, Player};
use crate::settings::Settings;
use crate::survey::{Refusal, Survey};

#[derive(serde::Serialize)]
pub struct Verdict {
    count: u64,
    last_bytes: u64,
    live_bytes: u64,
    /// Only PyTorch notes how much memory there was.
    room_bytes: Option<u64>,
    would_fit: Option<bool>,
}

impl Verdict {
    /// `None` if nothing was refused.
    pub fn reach(
        input: &mut Input,
        survey: &Survey,
        settings: &Settings,
        lag: u64,
    ) -> Result<Option<Self>, Failure> {
        let Some(Refusal { call, stream, bytes, live }) = survey.last_refusal else {
            return Ok(None);
        };
        let room = survey.original.and_then(|original| original.room_at_refusal);
        let mut is_granted = false;
        if let Some(room) = room.filter(|&room| live.saturating_add(bytes) <= room) {
            let limit = room.try_into().unwrap_or(usize::MAX);
            let capacity = Some(limit.saturating_add(USUAL_CAPACITY));
            let gpu = Gpu::open(Some(Backend::Sim), Simulation { lag, capacity })?;
            let watch = |player: &Player| {
                is_granted = player.calls_done() == call && player.could_alloc(stream, bytes);
                Ok(())
            };
            let (mut pass, config) =
                (input.pass("retrying")?.up_to(call), settings.config_for(survey.format)?);
            let outcome = player::replay(&mut pass, &gpu, config.limit(limit), false, watch)?;
            is_granted &= outcome.refusals == 0;
        }
        Ok(Some(Self {
            count: survey.refusals,
            last_bytes: bytes,
            live_bytes: live,
            room_bytes: room,
            would_fit: room.map(|_| is_granted),
        }))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [last, live] = [self.last_bytes, self.live_bytes].map(size);
        let requests = counted(self.count, "request");
        write!(f, "the recorded program was refused {requests}, which the table leaves out. ")?;
        write!(f, "The last was for {last}, with {live} live")?;
        let Some(room) = self.room_bytes else { return Ok(()) };
        let answer = match self.would_fit {
            Some(true) => "vramp grants it in a simulated replay",
            _ if self.live_bytes.saturating_add(self.last_bytes) > room => {
                "no allocator can grant it"
            }
            _ => "vramp is refused too in a simulated replay",
        };
        write!(f, ". In the {} that PyTorch held or saw free, {answer}", size(room))
    }
}
