//! Printing that never cuts a run short, since its figures may also go to a file.

use std::fmt::Display;
use std::io::{Error, ErrorKind, Write};
use std::sync::OnceLock;

use anyhow::{Result, bail};

static FIRST_FAILURE: OnceLock<Error> = OnceLock::new();

pub fn print_line(text: impl Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{text}") {
        FIRST_FAILURE.get_or_init(|| error);
    }
}

/// Fails if a line was lost. A reader that has gone is no failure.
pub fn finish() -> Result<()> {
    match FIRST_FAILURE.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => bail!("cannot print: {error}"),
        _ => Ok(()),
    }
}
