//! The time and memory that a command takes.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::sampling::median;

const RUNS: usize = 3;

pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub resident_mib: f64,
}

pub fn median_cost(command: &mut Command) -> Result<Cost> {
    let runs: Vec<_> = (0..RUNS).map(|_| cost(command)).collect::<Result<_>>()?;
    let of = |figure: fn(&Cost) -> f64| median(runs.iter().map(figure).collect());
    Ok(Cost {
        seconds: of(|it| it.seconds),
        cpu_seconds: of(|it| it.cpu_seconds),
        resident_mib: of(|it| it.resident_mib),
    })
}

fn cost(command: &mut Command) -> Result<Cost> {
    let start = Instant::now();
    let id = command.spawn().context("cannot run vramp")?.id() as libc::pid_t;
    // SAFETY: the structure is plain numbers.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both outlive the call. Unlike `Child::wait`, it gives this one child's usage.
    let waited = unsafe { libc::wait4(id, &mut status, 0, &mut usage) };
    ensure!(waited == id && status == 0, "{command:?} did not end cleanly");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        resident_mib: usage.ru_maxrss as f64 / 1024.0,
    })
}
