//! The tests under AddressSanitizer.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{LIBRARIES, PORTABLE_FEATURES};

pub fn run(shell: &Shell) -> Result<()> {
    let packages = LIBRARIES.into_iter().chain(["vramp-soak"]).map(|it| format!("--package={it}"));
    let host = cmd!(shell, "rustc --print host-tuple").read()?;
    let build = ["--locked", "--target", &host, "--target-dir=target/asan", PORTABLE_FEATURES];
    let test = cmd!(shell, "cargo test {packages...} {build...} --tests --no-fail-fast --");
    // The stable toolchain ships the sanitizer, and hides only its flag.
    let test = test.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
    Ok(test.run()?)
}
