//! `vramp doctor`.

mod device;
mod driver;
mod finding;
mod host;
mod sharing;

use std::path::PathBuf;
use std::process::ExitCode;

use gpu_sys::Driver;
use gpu_sys::sim::{self, Progress, Simulator};

use crate::failure::Failure;
use crate::gpu::Backend;
use finding::{Diagnosis, Section};

/// Try what vramp needs of this machine, and say what to do about what fails
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  vramp doctor
  vramp doctor --json
  CUDA_VISIBLE_DEVICES=2 vramp doctor

It opens each visible GPU, from two processes, and takes a few MiB there.
Exit status: 0 whatever it finds, 2 for bad input.")]
pub struct Args {
    /// Whose devices to try
    #[arg(long, value_enum, default_value = "cuda")]
    backend: Backend,
    /// Print one JSON object instead of the list
    #[arg(long)]
    json: bool,
    /// Be the second process of the test of sharing: a socket, a device's ordinal and a ticket
    #[arg(long, hide = true, num_args = 3)]
    import: Option<Vec<PathBuf>>,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let driver = match args.backend {
        Backend::Cuda => Driver::cuda(),
        Backend::Sim => {
            Ok(Simulator::with_config(sim::Config::new().progress(Progress::Lag(0))).driver())
        }
    };
    if let Some(request) = &args.import {
        return Ok(sharing::import(driver, request));
    }
    let count = driver.as_ref().map_or(0, Driver::device_count);
    let bar = crate::progress::bar("trying", Some(count as u64 + 1));
    let mut sections = vec![Section::new("Driver", driver::examine(&driver))];
    let mut first_device = None;
    for (driver, ordinal) in driver.iter().flat_map(|it| std::iter::repeat(it).zip(0..count)) {
        let device = driver.device(ordinal);
        sections.push(Section::new(format!("Device {ordinal}"), device::examine(driver, &device)));
        first_device = first_device.or(device.ok());
        bar.inc(1);
    }
    if count == 0 {
        sections.push(Section::new("Devices", device::untried()));
    }
    sections.push(Section::new("Host", host::examine(first_device.as_ref())));
    drop(bar);
    crate::output::print(&Diagnosis { sections }, args.json)?;
    Ok(ExitCode::SUCCESS)
}
