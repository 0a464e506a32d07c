//! `vramp replay`.

mod player;
mod summary;
mod work;

use std::path::PathBuf;
use std::process::ExitCode;

use bytesize::ByteSize;
use device_cache::{Config, DeviceCache, Strategy};
use vramp_trace::Reader;

use crate::failure::Failure;
use crate::gpu::{Backend, Gpu};
use player::Player;
use summary::Summary;
use work::{Checks, Work};

/// Run an allocation trace through the allocator, and print a summary
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramp replay traces/llama_varlen.csv.gz
  vramp replay traces/gnn_sampled.csv.gz --backend cuda --verify --limit 16GiB
  vramp replay traces/two_models_four_streams.csv.gz --lag 200 --conf reuse:wait --json
  vramp replay traces/gpt2_fixed.csv.gz --strategy segments

Exit status: 0 when clean, 1 for a refused request, hazard or leak, 2 for bad input.")]
pub struct Args {
    /// A trace: CSV with the header op,id,bytes,stream, plain or gzipped
    file: PathBuf,
    /// Where to run [default: a GPU if there is one, else the simulator]
    #[arg(long)]
    backend: Option<Backend>,
    /// Cap reserved memory, as in 16GiB or 512MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<usize>,
    /// One of paged, segments, binned, driver-pool and direct [default: paged]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// Settings as in VRAMP_CONF, which they override
    #[arg(long, value_name = "KEY:VALUE,...")]
    conf: Option<String>,
    /// Keep the simulated GPU this many rows behind the host
    #[arg(long, value_name = "N")]
    lag: Option<u64>,
    /// Fill every block, and check it before its free
    #[arg(long)]
    verify: bool,
    /// Print one JSON object instead of the summary
    #[arg(long)]
    json: bool,
}

impl Args {
    fn config(&self) -> Result<Config, Failure> {
        let config = Config::from_env()?.apply(self.conf.as_deref().unwrap_or(""))?;
        let config = self.limit.into_iter().fold(config, Config::limit);
        Ok(self.strategy.into_iter().fold(config, Config::strategy).exact_peaks(true))
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<ByteSize>().ok().filter(|size| size.0 < u64::MAX);
    size.and_then(|size| size.0.try_into().ok()).ok_or("expected a size such as 16GiB or 512MiB")
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let summary = replay(args)?;
    crate::output::print(&summary, args.json)?;
    Ok(if summary.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn replay(args: &Args) -> Result<Summary, Failure> {
    let bad_trace = |error| Failure::Trace(args.file.clone(), error);
    let mut reader = Reader::open(&args.file).map_err(bad_trace)?;
    let gpu = Gpu::open(args.backend, args.lag)?;
    let cache = DeviceCache::with_config(&gpu.device, args.config()?)?;
    let checks = match (args.verify, &gpu.simulator) {
        (true, _) => Checks::Contents,
        (false, Some(_)) => Checks::Ordering,
        (false, None) => Checks::None,
    };

    let mut player = Player::new(cache, Work::new(&gpu.device, checks)?);
    while let Some(op) = reader.next() {
        player.play(op.map_err(bad_trace)?, reader.line())?;
        gpu.simulator.iter().for_each(|simulator| simulator.tick());
    }
    let outcome = player.finish()?;
    Ok(Summary::new(&gpu, args.verify, outcome, gpu.leaked_resources()?))
}
