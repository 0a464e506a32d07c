//! Finding the programs that cargo builds.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;
use xshell::Cmd;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Test,
    Example,
    Binary,
}

pub struct Program {
    pub path: PathBuf,
    pub kind: Kind,
}

/// Runs a `cargo build`.
pub fn built_by(build: Cmd<'_>) -> Result<Vec<Program>> {
    let mut programs = Vec::new();
    for line in build.arg("--message-format=json-render-diagnostics").read()?.lines() {
        let message: Value = serde_json::from_str(line)?;
        let Some(path) = message["executable"].as_str() else { continue };
        let kind = match message["target"]["kind"][0].as_str() {
            _ if message["profile"]["test"] == true => Kind::Test,
            Some("example") => Kind::Example,
            _ => Kind::Binary,
        };
        programs.push(Program { path: path.into(), kind });
    }
    Ok(programs)
}
