//! `vramp report`.

mod lanes;
mod map;
mod moment;
mod page;
mod run;
mod sites;
mod target;
mod timeline;

use std::path::PathBuf;
use std::process::ExitCode;

use vramp_trace::{Format, Still};

use crate::compare::Comparison;
use crate::failure::Failure;
use crate::input::{self, Input, Opened};
use crate::settings::Settings;
use crate::survey::Survey;
use lanes::Lanes;
use map::Map;
use moment::{Moment, blocks_in};
use sites::Stack;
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
    /// These two are missing where there is no history.
    comparison: Option<Comparison>,
    timeline: Option<Timeline>,
    moment: Moment,
    /// In the order of the comparison's rows.
    views: Vec<View>,
    refusals: Vec<Refusal>,
}

/// One allocator's memory.
#[derive(serde::Serialize)]
struct View {
    name: String,
    /// For each point of the timeline.
    reserved: Vec<u64>,
    held: Vec<Held>,
    map: Map,
}

/// A request that the recorded program did not get.
#[derive(serde::Serialize)]
struct Refusal {
    bytes: u64,
    call: Option<u64>,
    circumstances: String,
    stack: Stack,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    args.settings.config().map(drop)?;
    let mut input = Input::open(&args.input)?.repeatable()?;
    let target = Target::open(&args.output, &args.input.file)?;
    let report = match input.read("reading")? {
        Opened::Calls(pass) => run::report(&mut input, &Survey::take(pass)?, &args.settings)?,
        Opened::Still(still) => report_still(input.name(), still),
    };
    target.write(&page::render(&report))?;
    Ok(ExitCode::SUCCESS)
}

fn report_still(file: String, still: Still) -> Report {
    let (lanes, streams) = Lanes::of_regions(&still.regions);
    let blocks = blocks_in(&still.regions, &streams);
    let moment = Moment::new(None, still.requested_bytes, blocks.values());
    let map = Map::new(&still.regions, still.requested_bytes, &blocks, &streams, &moment);
    let name = if still.format == Format::Torch { "PyTorch" } else { "vramp" };
    let refusal = still.refusal.map(|refusal| Refusal {
        bytes: refusal.bytes,
        call: None,
        circumstances: refusal.message,
        stack: Stack::new(refusal.site.as_ref()),
    });
    Report {
        file,
        format: still.format.to_string(),
        lanes: lanes.names,
        comparison: None,
        timeline: None,
        moment,
        views: vec![View { name: name.into(), reserved: Vec::new(), held: Vec::new(), map }],
        refusals: refusal.into_iter().collect(),
    }
}
