//! The workspace's chores, run as `cargo xtask`.

mod ci;
mod needs;
mod pack;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

/// The workspace's chores
#[derive(Parser)]
enum Task {
    /// Run every check; those that need a GPU are listed as skipped if there is none
    Ci,
    /// Pack the GPU tests, examples and benchmark for a host with no Rust and no network
    Pack {
        /// The folder to fill, relative to the workspace
        #[arg(default_value = "gpu-pack")]
        folder: PathBuf,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no workspace")?);
    match task {
        Task::Ci => ci::run(&shell),
        Task::Pack { folder } => pack::run(&shell, &folder),
    }
}
