//! Checking that the compiler refuses each unsound program, and for the right reason.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;
use xshell::Shell;

use crate::LIBRARIES;

pub const PROGRAMS: &str = include_str!("../../unsound.rs");

pub fn check(shell: &Shell) -> Result<()> {
    let features = LIBRARIES.map(|it| format!("--features={it}/cuda,{it}/sim"));
    let build = super::cargo(shell, "build")
        .args(["-p", "uses-all", "--message-format=json"])
        .args(features);
    let mut found = BTreeSet::new();
    for line in build.ignore_status().ignore_stderr().read()?.lines() {
        let message = &serde_json::from_str::<Value>(line)?["message"];
        let mut spans = message["spans"].as_array().into_iter().flatten();
        if let Some(span) = spans.find(|it| it["is_primary"] == true && message["level"] == "error")
        {
            let code = message["code"]["code"].as_str().unwrap_or("with no code");
            found.insert(format!("line {}: {code}", span["line_start"]));
        }
    }
    let expect =
        |(line, text): (u32, &str)| Some(format!("line {line}: {}", text.split_once("//~ ")?.1));
    let expected: BTreeSet<_> = (1..).zip(PROGRAMS.lines()).filter_map(expect).collect();
    let (missing, other) = (expected.difference(&found), found.difference(&expected));
    ensure!(
        found == expected,
        "xtask/unsound.rs lacks the errors {:?}, and has {:?}",
        Vec::from_iter(missing),
        Vec::from_iter(other)
    );
    Ok(())
}
