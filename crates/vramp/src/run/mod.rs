//! `vramp run`.

mod child;
mod leaks;
mod page;
mod stand_in;
mod summary;
mod symbols;
mod witness;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use device_cache::Config;
use vramp_run_log::{FOLDER_VARIABLE, Log, SITES_VARIABLE, TRACES_VARIABLE};

use crate::failure::Failure;
use leaks::Leaks;
use summary::Summary;
use symbols::Symbols;

/// As LeakSanitizer has it, which few programs use for themselves.
const LEAKED: u8 = 23;
/// These three are as in `env` and the shells.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run an unchanged CUDA program, and its children, on vramp
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramp run -- ./server --port 8000
  vramp run --leak-check -- ./tests
  VRAMP_CONF=limit:8GiB vramp run --report memory.html -- ./train

Exit status: the program's own. If that is 0, it is 23 for a leak and 125 for a failure of vramp.
It is 127 if there is no such program.")]
pub struct Args {
    /// Print which calls vramp has served, and which went to the driver
    #[arg(long)]
    summary: bool,
    /// List what was never freed, and what kept growing, by call site
    #[arg(long)]
    leak_check: bool,
    /// Write a page that shows where the memory went
    #[arg(long, value_name = "HTML")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> ExitCode {
    run_program(args).unwrap_or_else(|failure| {
        say(format_args!("error: {failure}\n"));
        match failure {
            Failure::CannotRun(_, error) if error.kind() == io::ErrorKind::NotFound => NOT_FOUND,
            Failure::CannotRun(..) => CANNOT_RUN,
            _ => OWN_FAILURE,
        }
        .into()
    })
}

fn run_program(args: &Args) -> Result<ExitCode, Failure> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    child::pass_on_sigpipe(&mut command);
    let cannot_run = |error| Failure::CannotRun(args.command[0].clone().into(), error);
    if stand_in::prepare(&mut command)? {
        Config::from_env().map(drop)?;
    }
    if !(args.summary || args.leak_check || args.report.is_some()) {
        // The program takes this process's place, with its id, its signals and its exit status.
        return Err(cannot_run(command.exec()));
    }
    args.report.as_deref().map(page::check).transpose()?;
    let folder =
        tempfile::Builder::new().prefix("vramp-run-").tempdir().map_err(Failure::NoFolder)?;
    command.env(FOLDER_VARIABLE, std::path::absolute(&folder).map_err(Failure::NoFolder)?);
    command.envs((args.leak_check || args.report.is_some()).then_some((SITES_VARIABLE, "1")));
    command.envs(args.report.as_ref().map(|_| (TRACES_VARIABLE, "1")));
    let status = child::run(command).map_err(cannot_run)?;

    let logs =
        Log::read_all(folder.path()).map_err(|it| Failure::Unreadable(folder.path().into(), it));
    let verdict = logs.and_then(|logs| tell(args, &logs)).unwrap_or_else(|failure| {
        say(format_args!("error: {failure}\n"));
        OWN_FAILURE
    });
    drop(folder);
    Ok(match (status.code(), status.signal()) {
        (Some(0), _) => verdict,
        (Some(code), _) => code as u8,
        (None, signal) => child::die_of(signal.unwrap_or(libc::SIGKILL)),
    }
    .into())
}

/// Says what was asked for, and returns the exit status for a program that has succeeded.
fn tell(args: &Args, logs: &[Log]) -> Result<u8, Failure> {
    if logs.is_empty() {
        say(
            "vramp: no process has asked the CUDA driver for memory, a stream, an event or a graph\n",
        );
        return Ok(0);
    }
    if args.summary {
        say(Summary(logs));
    }
    let mut symbols = Symbols::default();
    let is_unchecked = args.leak_check && logs.iter().any(|log| log.is_bypassed);
    let leaks = args.leak_check.then(|| Leaks::find(logs, &mut symbols));
    leaks.iter().filter(|it| it.are_found() || !is_unchecked).for_each(say);
    args.report.as_deref().map(|page| page::write(page, logs, &mut symbols)).transpose()?;
    match leaks.is_some_and(|it| it.are_found()) {
        true => Ok(LEAKED),
        false if is_unchecked => {
            Err(Failure::Usage("a process that went round vramp was not checked for leaks"))
        }
        false => Ok(0),
    }
}

/// Standard output is the program's.
fn say(text: impl std::fmt::Display) {
    let _ = write!(io::stderr(), "{text}");
}
