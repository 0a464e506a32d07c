//! Naming and creating the files that a cache writes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use gpu_sys::Device;

use crate::error::FileError;

/// How many names are tried for one file.
const MAX_NUMBER: u32 = 100_000;

/// Fills in `{pid}` and `{device}`.
pub fn fill_in(pattern: &Path, pid: u32, device: &str) -> PathBuf {
    let fill = |text: &str| text.replace("{pid}", &pid.to_string()).replace("{device}", device);
    pattern.to_str().map_or_else(|| pattern.into(), |text| fill(text).into())
}

/// The same for this process. It also fixes the folder, since the program may move to another.
pub(crate) fn resolve(pattern: &Path, device: &Device) -> Result<PathBuf, FileError> {
    let filled = fill_in(pattern, std::process::id(), &device.ordinal().to_string());
    let checked = std::path::absolute(&filled).and_then(|path| {
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        match path.parent().unwrap_or(&path).metadata()?.is_dir() {
            true => Ok(path),
            false => Err(io::ErrorKind::NotADirectory.into()),
        }
    });
    checked.map_err(|error| FileError::new(&filled, error))
}

/// Creates `a.csv`, or the first of `a.2.csv`, `a.3.csv` and so on that does not exist.
///
/// Each name goes to one caller only, also among processes, so none can harm another's file.
pub(crate) fn create_unused(path: &Path) -> Result<(File, PathBuf), FileError> {
    let (mut name, mut number) = (path.to_owned(), 1);
    loop {
        match File::create_new(&name) {
            Ok(file) => return Ok((file, name)),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && number < MAX_NUMBER => {}
            Err(error) => return Err(FileError::new(&name, error)),
        }
        number += 1;
        name = path.with_extension(number.to_string());
        name.add_extension(path.extension().unwrap_or_default());
    }
}
