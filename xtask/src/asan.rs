//! The tests under AddressSanitizer.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{LIBRARIES, PORTABLE_FEATURES};

/// They count mappings, make mapping fail, or lock pages, and the sanitizer interferes with each.
const SKIPPED: [&str; 3] = [
    "on_the_simulator",
    "each_flow_ends_well_whichever_call_fails",
    "pinned::hazards::unmapping_without_unregistering_gives_stale_bytes",
];

pub fn run(shell: &Shell) -> Result<()> {
    let packages = LIBRARIES.into_iter().chain(["vramp-soak"]).map(|it| format!("--package={it}"));
    let host = cmd!(shell, "rustc --print host-tuple").read()?;
    let build = ["--locked", "--target", &host, "--target-dir=target/asan", PORTABLE_FEATURES];
    let test = cmd!(shell, "cargo test {packages...} {build...} --tests --no-fail-fast --");
    // The stable toolchain ships the sanitizer, and hides only its flag.
    let test = test.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
    // Many tests forget things, or exit with them, on purpose. The simulator's ledger finds leaks.
    let test = test.env("ASAN_OPTIONS", "detect_leaks=0").arg("--exact");
    Ok(test.args(SKIPPED.into_iter().flat_map(|name| ["--skip", name])).run()?)
}
