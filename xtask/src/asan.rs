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
    let packages = LIBRARIES.into_iter().chain(["vramp-c", "vramp-soak"]);
    let packages = &Vec::from_iter(packages.map(|it| format!("--package={it}")));
    let host = cmd!(shell, "rustc --print host-tuple").read()?;
    let build = ["--locked", "--target", &host, "--target-dir=target/asan", PORTABLE_FEATURES];
    // The stable toolchain ships the sanitizer, and hides only its flag.
    shell.set_var("RUSTC_BOOTSTRAP", "1");
    shell.set_var("RUSTFLAGS", "-Zsanitizer=address");
    // The C programs link an example, and bring the sanitizer's runtime.
    cmd!(shell, "cargo build {packages...} {build...} --examples").run()?;
    let test = cmd!(shell, "cargo test {packages...} {build...} --tests --no-fail-fast --");
    let test = test.env("CFLAGS", "-fsanitize=address");
    // Many tests forget things, or exit with them, on purpose. The simulator's ledger finds leaks.
    let test = test.env("ASAN_OPTIONS", "detect_leaks=0").arg("--exact");
    Ok(test.args(crate::skipping(&SKIPPED)).run()?)
}
