// Layers, lowest first. A module imports only from the lines above its own.
// 1. refusal, tally
// 2. site
// 3. actor
// 4. world

//! Runs random programs over all crates, and names the seed of one that goes wrong.

mod actor;
mod refusal;
mod site;
mod tally;
mod world;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use clap::Parser;

use tally::Tally;

/// Far longer than a world takes, even under a sanitizer.
const HANG: Duration = Duration::from_secs(300);

/// Run random programs over all of vramp's crates. Each seed gives one world, which is built, used
/// by three threads, torn down and checked
#[derive(Parser)]
struct Args {
    /// The first seed [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Stop after the world that reaches this many operations
    #[arg(long, value_name = "N", default_value_t = 100_000_000)]
    operations: u64,
    /// Stop after the world that reaches this time
    #[arg(long, value_name = "N")]
    seconds: Option<u64>,
    /// Run on the real GPUs, where no call is made to fail
    #[arg(long)]
    cuda: bool,
    /// Give every cache this strategy [default: a random one for each]
    #[arg(long)]
    strategy: Option<device_cache::Strategy>,
}

fn main() -> ExitCode {
    let Args { seed, operations, seconds, cuda, strategy } = Args::parse();
    let driver = match cuda.then(gpu_sys::Driver::cuda).transpose() {
        Ok(driver) => driver,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::from(2);
        }
    };
    let (first, start) = (seed.unwrap_or_else(|| fastrand::u32(..).into()), Instant::now());
    if let Err(status) = print(format!("first seed {first}\n")) {
        return status;
    }
    let mut total = Tally::default();
    for seed in (0..).map(|world| first.wrapping_add(world)) {
        let (driver, (sender, receiver)) = (driver.clone(), mpsc::channel());
        std::thread::spawn(move || sender.send(world::run(seed, driver, strategy)));
        match receiver.recv_timeout(HANG) {
            Ok(tally) => total += tally,
            Err(error) => {
                let what = if error == RecvTimeoutError::Timeout { "hangs" } else { "failed" };
                let strategy = strategy.map(|it| format!(" --strategy {it}")).unwrap_or_default();
                let flags = format!("{}{strategy}", if cuda { " --cuda" } else { "" });
                eprintln!("seed {seed} {what}: repeat it with --seed {seed} --operations 1{flags}");
                if cuda || seed % 2 == 1 {
                    eprintln!(
                        "that repeats its program but not its timing, so it may take many tries"
                    );
                }
                return ExitCode::FAILURE;
            }
        }
        if total.worlds.is_multiple_of(100) {
            eprintln!("{} operations, up to seed {seed}", total.operations);
        }
        let is_late = seconds.is_some_and(|seconds| start.elapsed().as_secs() >= seconds);
        if is_late || total.operations >= operations {
            break;
        }
    }
    if let Err(status) = print(total.to_string()) {
        return status;
    }
    // A simulated world may be one of little but failures. Of two worlds, one shares memory.
    let lacks_hand_offs = total.hand_offs == 0 && (total.worlds > 1 || first % 2 == 1);
    if cuda && (total.checks == 0 || total.launches == 0 || lacks_hand_offs) {
        eprintln!("error: a kind of operation never succeeded, so the run shows nothing of it");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// A reader that has gone is no failure.
fn print(text: String) -> Result<(), ExitCode> {
    match write!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("error: cannot print: {error}");
            Err(ExitCode::from(2))
        }
        _ => Ok(()),
    }
}
