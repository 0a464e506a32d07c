//! `vramp report`.

mod frames;
mod lanes;
mod map;
mod moment;
mod page;
mod plan;
mod recorded;
mod run;
mod sites;
mod still;
mod target;
mod timeline;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::compare::{self, Comparison};
use crate::failure::Failure;
use crate::input::{self, Input, Opened, Purpose};
use crate::settings::Settings;
use crate::survey::Survey;
use map::Map;
use moment::Moment;
use target::Target;
use timeline::{Held, Timeline};

/// Draw where the memory went, as one page that opens offline
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramp report samples/train.pickle -o train.html
  vramp report traces/two_models_four_streams.csv.gz --lag 200 -o busy.html
  vramp report oom.json -o oom.html

A snapshot with no history is drawn as it is. Any other file is also replayed under each strategy.
Exit status: 0 with a page, 1 for a hazard or leak, 2 for bad input.")]
pub struct Args {
    #[command(flatten)]
    input: input::Args,
    /// The page to write
    #[arg(short, long, value_name = "HTML")]
    output: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

/// All that the page shows. Its size does not grow with the file's.
#[derive(serde::Serialize)]
struct Report {
    file: String,
    format: String,
    lanes: Vec<String>,
    /// The text of each frame that a stack refers to.
    frames: Vec<String>,
    /// These two are missing where there is no history.
    comparison: Option<Comparison>,
    timeline: Option<Timeline>,
    /// How many requests the recorded program was refused. Not all may be among the moments.
    refusals: u64,
    /// In the order of their calls.
    moments: Vec<Moment>,
    /// In the order of the comparison's rows.
    views: Vec<View>,
}

/// One allocator's memory.
#[derive(serde::Serialize)]
struct View {
    name: String,
    /// For each point of the timeline.
    reserved: Vec<u64>,
    held: Vec<Held>,
    /// For each moment.
    maps: Vec<Map>,
}

impl View {
    fn empty(name: String) -> Self {
        Self { name, reserved: Vec::new(), held: Vec::new(), maps: Vec::new() }
    }
}

pub fn check_page(page: &Path) -> Result<ExitCode, Failure> {
    Target::open(page, None).map(|_| ExitCode::SUCCESS)
}

/// Writes the page for a trace. Its replays run on the simulator, and so leave the GPU to others.
pub fn write(trace: &Path, page: &Path) -> Result<(), Failure> {
    let (input, output) = (input::Args::of(trace), page.into());
    run(&Args { input, output, settings: Settings::simulated() }).map(drop)
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    args.settings.config().map(drop)?;
    let passes = [&[Purpose::Reading; 2][..], &compare::USUAL_PASSES].concat();
    let input = Input::open(&args.input, &passes)?.repeatable()?;
    let target = Target::open(&args.output, Some(&args.input.file))?;
    let report = match input.read(Purpose::Reading)? {
        Opened::Calls(pass) => run::report(&input, &Survey::take(pass)?, &args.settings)?,
        Opened::Still(still) => still::report(input.name(), &still),
    };
    // This clears the progress bar.
    drop(input);
    target.write(&page::render(&report))?;
    Ok(ExitCode::SUCCESS)
}
