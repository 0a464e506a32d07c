//! Measuring in a process of its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::de::DeserializeOwned;

use crate::allocator::Allocator;
use crate::args::Args;

pub fn run_worker<T: DeserializeOwned>(
    args: &Args,
    allocator: Allocator,
    shim: Option<&Path>,
    folder: &Path,
) -> Result<T> {
    run_process(
        args,
        ["--worker", &allocator.to_string()],
        allocator.torch_settings(),
        shim,
        folder,
    )
}

/// Runs this program again with the arguments `role`, and reads the figures that it writes.
pub fn run_process<T: DeserializeOwned>(
    args: &Args,
    role: [&str; 2],
    torch_settings: &str,
    shim: Option<&Path>,
    folder: &Path,
) -> Result<T> {
    let json = folder.join("figures.json");
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--suite", args.suite.to_possible_value().context("no such suite")?.get_name()]);
    command.args(role).arg("--json").arg(&json);
    command.args(shim.iter().flat_map(|shim| ["--shim".as_ref(), shim.as_os_str()]));
    command.args(args.seed.map(|seed| format!("--seed={seed}")));
    command.args(args.scale.map(|scale| format!("--scale={scale}")));
    command.args(args.simulated.then_some("--simulated")).arg("--").args(&args.traces);
    command.env_remove("PYTORCH_CUDA_ALLOC_CONF").env("PYTORCH_ALLOC_CONF", torch_settings);
    // RMM logs every refusal, and sizing its pools provokes many.
    let output = command.stdout(Stdio::null()).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(log.lines());
    let last_words = lines[lines.len().saturating_sub(5)..].join(" / ");
    ensure!(output.status.success(), "{}: {last_words}", output.status);
    Ok(serde_json::from_slice(&std::fs::read(json)?)?)
}
