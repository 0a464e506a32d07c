//! Printing a command's result.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use bytesize::ByteSize;
use serde::Serialize;

use crate::failure::Failure;

/// A reader that has gone is no failure.
pub fn print(result: &(impl Display + Serialize), as_json: bool) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    let written = if as_json {
        serde_json::to_writer(&mut out, result).map_err(Into::into).and_then(|()| writeln!(out))
    } else {
        write!(out, "{result}")
    };
    match written {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::Output(error)),
        _ => Ok(()),
    }
}

pub fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes))
}

/// A count with its noun, as in "1 stream" and "2 streams".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
