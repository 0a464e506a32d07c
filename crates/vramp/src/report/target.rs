//! The file that a page goes to. Nothing but another page is ever replaced, and only by a whole one.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::failure::Failure;

pub struct Target(PathBuf);

impl Target {
    /// Finds the usual mistakes before the replays, which may take minutes.
    pub fn open(path: &Path, input: &Path) -> Result<Self, Failure> {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        if identity(path).is_some() && identity(path) == identity(input) {
            return Err(Failure::Usage("the page would overwrite its own input"));
        }
        let target = Self(path.into());
        target.check().map_err(|error| Failure::Unwritable(path.into(), error))?;
        Ok(target)
    }

    pub fn write(self, page: &str) -> Result<(), Failure> {
        let written = match self.is_special() {
            true => std::fs::write(&self.0, page),
            false => self.draft().and_then(|(mut draft, path)| {
                draft.write_all(page.as_bytes())?;
                Ok(draft.persist(path).map(drop)?)
            }),
        };
        written.map_err(|error| Failure::Unwritable(self.0, error))
    }

    fn check(&self) -> io::Result<()> {
        if self.is_special() {
            return Ok(());
        }
        let mut head = Vec::new();
        if let Ok(file) = File::open(&self.0) {
            file.take(64).read_to_end(&mut head)?;
        }
        let is_named_a_page = self.0.extension().is_some_and(|it| it == "html" || it == "htm");
        let head = head.trim_ascii().to_ascii_lowercase();
        if !(is_named_a_page || head.is_empty() || head.starts_with(b"<!doctype html")) {
            return Err(io::Error::other("it exists, and is no page"));
        }
        self.draft().map(drop)
    }

    /// A pipe or a device.
    fn is_special(&self) -> bool {
        self.0.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir())
    }

    /// A new file, and the name that it is to get.
    fn draft(&self) -> io::Result<(NamedTempFile, PathBuf)> {
        let path = self.0.canonicalize().or_else(|_| std::path::absolute(&self.0))?;
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o666));
        let folder = path.parent().unwrap_or(&path).canonicalize()?;
        // The error would name the draft.
        let draft = builder.tempfile_in(folder).map_err(|error| error.kind())?;
        Ok((draft, path))
    }
}
