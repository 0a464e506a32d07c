//! `vramp replay`.

mod summary;

use std::process::ExitCode;

use device_cache::{Config, Strategy};

use crate::failure::Failure;
use crate::input::{self, Input, Purpose};
use crate::player::{self, Checks};
use crate::settings::Settings;
use summary::Summary;

/// Run a file's allocations through the allocator, and print a summary
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramp replay traces/llama_varlen.csv.gz
  vramp replay samples/train.pickle --limit 320MiB
  vramp replay samples/rmm_log.csv --strategy segments
  vramp replay traces/gnn_sampled.csv.gz --backend cuda --verify
  vramp replay traces/two_models_four_streams.csv.gz --lag 200 --conf reuse:wait --json

Exit status: 0 when clean, 1 for a refused request, hazard or leak, 2 for bad input.")]
pub struct Args {
    #[command(flatten)]
    input: input::Args,
    #[command(flatten)]
    settings: Settings,
    /// One of paged, segments, binned, driver-pool and direct [default: paged]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// Fill every block, and check it before its free
    #[arg(long)]
    verify: bool,
    /// Print one JSON object instead of the summary
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let summary = replay(args)?;
    crate::output::print(&summary, args.json)?;
    Ok(if summary.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn replay(args: &Args) -> Result<Summary, Failure> {
    let config = args.strategy.into_iter().fold(args.settings.config()?, Config::strategy);
    let mut pass = Input::open(&args.input, &[Purpose::Replaying])?.pass(Purpose::Replaying)?;
    let gpu = args.settings.open_gpu(pass.reader.device_memory())?;
    let checks = if args.verify { Checks::Contents } else { Checks::usual(&gpu) };
    let outcome = player::replay(&mut pass, &gpu, config, checks, |_| Ok(()))?;
    Ok(Summary::new(&gpu, &pass.reader, args.verify, outcome))
}
