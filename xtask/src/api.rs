//! A snapshot of each library's public API, so that a break shows in a diff.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{LIBRARIES, PORTABLE_FEATURES};

const OTHER_LIBRARIES: [&str; 4] =
    ["vramp-pages", "vramp-placement", "vramp-snapshot", "vramp-trace"];
/// Traits that rustdoc lists, and no stable program can name.
const UNSTABLE: [&str; 3] = ["::Freeze for ", "::UnsafeUnpin for ", "::StructuralPartialEq for "];

/// Also fails on a warning of rustdoc. With `bless` it writes the snapshots, and otherwise compares.
pub fn run(shell: &Shell, bless: bool) -> Result<()> {
    cmd!(shell, "cargo doc --locked --workspace {PORTABLE_FEATURES} --no-deps")
        .env("RUSTDOC", shell.current_dir().join("xtask/src/unstable-rustdoc.sh"))
        .env("RUSTDOCFLAGS", "-D warnings -Z unstable-options --output-format json")
        .run()?;
    for library in LIBRARIES.into_iter().chain(OTHER_LIBRARIES) {
        let (api, path) = (read(shell, library)?, format!("api/{library}.txt"));
        if bless {
            shell.write_file(&path, api)?;
        } else {
            let is_same = cmd!(shell, "diff -u {path} -").stdin(api).quiet().run().is_ok();
            ensure!(
                is_same,
                "the API has changed: if that is meant, run `cargo xtask api --bless`"
            );
        }
    }
    Ok(())
}

/// Each public item, on a line of its own.
fn read(shell: &Shell, library: &str) -> Result<String> {
    let json = shell.current_dir().join(format!("target/doc/{}.json", library.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.context("cannot read rustdoc's JSON: `public-api` must suit this toolchain")?;
    let lines = api.items().map(|item| format!("{item}\n"));
    Ok(lines.filter(|line| !UNSTABLE.iter().any(|it| line.contains(it))).collect())
}
