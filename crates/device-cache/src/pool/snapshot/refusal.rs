//! What a refused request leaves behind: a row in the trace, and a snapshot.

use std::path::{Path, PathBuf};

use gpu_sys::Device;
use gpu_sys::lock::{Mutex, rank};
use vramp_snapshot::{Format, Refusal, Snapshot};

use super::Streams;
use crate::error::{Error, ErrorKind, FileError, OutOfMemory};
use crate::events::Event;
use crate::output;
use crate::pool::{Membership, Pool};
use crate::request::{BlockRequest, MayBlock};

/// Where the snapshot of the latest refusal goes.
pub(crate) struct OomFile {
    wanted: PathBuf,
    /// The name that the first refusal took.
    claimed: Mutex<rank::RefusalFile, Option<PathBuf>>,
}

impl Pool {
    /// The error for a request to this pool, or to its graph pool `member`. No lock is held.
    #[cold]
    pub(in crate::pool) fn refuse(
        &self,
        request: &BlockRequest<'_>,
        member: Option<&Membership>,
        mut report: OutOfMemory,
    ) -> Error {
        let events = member.map_or(&self.events, |member| &member.events);
        events.emit(Event::Refused(request, &report.shortage()));
        if request.may_block == MayBlock::No {
            return ErrorKind::OutOfMemory(report).into();
        }
        // The program may be about to abort. A failure has been logged.
        let _ = events.tap.as_ref().map(|tap| tap.flush());
        let Some(file) = &self.oom_file else { return ErrorKind::OutOfMemory(report).into() };
        let mut streams = Streams::default();
        let mut snapshot = self.group_snapshot(&mut streams);
        let kind = member.map_or_else(|| self.kind(), Membership::kind);
        let stream = streams.index_of(request.stream);
        let mut refusal = Refusal::new(request.len as u64, kind, stream, report.to_string());
        refusal.site = request.site.as_deref().map(Into::into);
        (snapshot.refusal, snapshot.streams) = (Some(refusal), streams.listed());
        match file.replace_with(&snapshot) {
            Ok(path) => report.snapshot = Some(path),
            Err(error) => tracing::warn!(%error, path = ?file.wanted, "no snapshot was written"),
        }
        ErrorKind::OutOfMemory(report).into()
    }
}

impl OomFile {
    pub fn new(pattern: &Path, device: &Device) -> Result<Self, FileError> {
        Ok(Self { wanted: output::resolve(pattern, device)?, claimed: Mutex::default() })
    }

    /// The file is replaced in one step, so a full disk or a kill leaves the snapshot before.
    fn replace_with(&self, snapshot: &Snapshot) -> Result<PathBuf, Box<dyn std::error::Error>> {
        let mut claimed = self.claimed.lock();
        let (file, draft) = output::create_unused(&self.wanted.with_added_extension("part"))?;
        let publish = || {
            snapshot.write(Format::for_path(&self.wanted), file)?;
            let path = match &*claimed {
                Some(path) => path.clone(),
                None => claimed.insert(output::create_unused(&self.wanted)?.1).clone(),
            };
            std::fs::rename(&draft, &path)?;
            Ok(path)
        };
        publish().inspect_err(|_| drop(std::fs::remove_file(&draft)))
    }
}
