// Layers, lowest first. A module imports only from the lines above its own.
// 1. failure, progress
// 2. gpu, idle, input, output
// 3. doctor, player, settings
// 4. leak_check, replay, survey
// 5. verdict
// 6. compare
// 7. report
// 8. run

//! The `vramp` command.

mod compare;
mod doctor;
mod failure;
mod gpu;
mod idle;
mod input;
mod leak_check;
mod output;
mod player;
mod progress;
mod replay;
mod report;
mod run;
mod settings;
mod survey;
mod verdict;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// CUDA memory management: less memory reserved, and less time per call.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  vramp run -- ./program                     Run any CUDA program on vramp
  vramp compare snapshot.pickle              Would vramp reserve less than PyTorch did?
  vramp report snapshot.pickle -o out.html   Where did the memory go?
  vramp replay rmm_log.csv --limit 16GiB     Would the job fit?
  vramp doctor                               What works on this machine?

Only the first needs a GPU."
)]
enum Command {
    Run(run::Args),
    Replay(replay::Args),
    Compare(compare::Args),
    Report(report::Args),
    Doctor(doctor::Args),
    LeakCheck(leak_check::Args),
    /// Fail if `report` could not write this page. `python -m vramp --report` asks before a job starts
    #[command(hide = true)]
    CheckPage {
        page: PathBuf,
    },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => Ok(run::run(&args)),
        Command::Replay(args) => replay::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::LeakCheck(args) => leak_check::run(&args),
        Command::CheckPage { page } => report::check_page(&page),
    };
    outcome.unwrap_or_else(|failure| {
        eprintln!("error: {failure}");
        failure.exit_code()
    })
}
