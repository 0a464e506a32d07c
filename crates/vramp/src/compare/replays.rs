//! Replaying a file under several strategies.

use std::num::NonZero;
use std::sync::Mutex;

use device_cache::Strategy;

use super::table::Comparison;
use crate::failure::Failure;
use crate::gpu::Backend;
use crate::input::{Input, Purpose};
use crate::player::{self, Checks, Outcome, Player};
use crate::settings::Settings;
use crate::survey::Survey;

/// What [`Replays::each`] makes on the simulator.
pub const USUAL_PASSES: [Purpose; 4] = [Purpose::Replaying; 4];
/// Replays that run side by side have at most so many live blocks together, which is about 1 GiB.
const BLOCKS_AT_ONCE: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct Replays<'a> {
    pub input: &'a Input,
    pub survey: &'a Survey,
    pub settings: &'a Settings,
}

impl Replays<'_> {
    /// Calls `replay` for each strategy of `comparison`, and gives the results in their order. On
    /// the simulator each replay has a GPU of its own, so they run side by side.
    pub fn each<T: Send>(
        self,
        comparison: &Comparison,
        replay: impl Fn(Strategy) -> Result<T, Failure> + Sync,
    ) -> Result<Vec<T>, Failure> {
        let strategies = comparison.strategies();
        let threads = match comparison.backend() {
            Backend::Sim => std::thread::available_parallelism().map_or(1, NonZero::get),
            Backend::Cuda => 1,
        };
        let threads = threads.min(BLOCKS_AT_ONCE / (self.survey.most_blocks + 1));
        let mut results = Vec::from_iter(strategies.iter().map(|_| None));
        // The last, `direct`, takes as long as the others together, so it starts first.
        let jobs = Mutex::new(strategies.iter().zip(&mut results).rev());
        let next_job = || jobs.lock().ok()?.next();
        let work = || {
            while let Some((&strategy, result)) = next_job() {
                *result = Some(replay(strategy));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads.min(strategies.len()) {
                // If no thread can be had, this one does the work.
                drop(std::thread::Builder::new().spawn_scoped(scope, work));
            }
            work();
        });
        results.into_iter().flatten().collect()
    }

    /// Replays the surveyed calls under one strategy. A hazard or a leak would void the figures.
    pub fn one(
        self,
        strategy: Strategy,
        watch: impl FnMut(&Player) -> Result<(), Failure>,
    ) -> Result<Outcome, Failure> {
        let Self { input, survey, settings } = self;
        let (gpu, config) =
            (survey.open_gpu(settings)?, settings.config_for(survey.format)?.strategy(strategy));
        let mut pass = input.pass(Purpose::Replaying)?.up_to(survey.calls);
        // Simulated work takes about half of a replay's time, and changes the figures only if it
        // lags. Otherwise just the default strategy gets work, so that it is checked for races.
        let needs_work = gpu.lag > 0 || strategy == Strategy::Paged;
        let checks = if needs_work { Checks::usual(&gpu) } else { Checks::None };
        let outcome = player::replay(&mut pass, &gpu, config, checks, watch)?;
        match (&outcome.first_hazard, outcome.leaked_resources) {
            (None, 0) => Ok(outcome),
            (Some(hazard), _) => Err(Failure::Check(strategy.to_string(), hazard.clone())),
            (None, leaked) => Err(Failure::Check(strategy.to_string(), format!("{leaked} leaked"))),
        }
    }
}
