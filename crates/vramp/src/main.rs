//! The `vramp` command.

mod failure;
mod gpu;
mod leak_check;
mod output;
mod replay;

use std::process::ExitCode;

use clap::Parser;

/// CUDA memory management: less memory reserved, and less time per call.
#[derive(Parser)]
#[command(version)]
enum Command {
    Replay(replay::Args),
    LeakCheck(leak_check::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Replay(args) => replay::run(&args),
        Command::LeakCheck(args) => leak_check::run(&args),
    };
    outcome.unwrap_or_else(|failure| {
        eprintln!("error: {failure}");
        failure.exit_code()
    })
}
