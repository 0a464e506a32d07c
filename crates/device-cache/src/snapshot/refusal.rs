//! What a refused request leaves behind: a row in the trace, and a snapshot.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use gpu_sys::Device;

use super::{Format, Refusal, Snapshot, Streams};
use crate::graphs::Arena;
use crate::lock::lock;
use crate::pool::{Patience, Pool};
use crate::record::Event;
use crate::tracking::CallSite;
use crate::{Error, ErrorKind, FileError, output};

/// Where the snapshot of the latest refusal goes.
pub(crate) struct OomFile {
    wanted: PathBuf,
    /// The name that the first refusal took.
    claimed: Mutex<Option<PathBuf>>,
}

/// Who asked for memory in vain.
pub(crate) struct Refused<'a> {
    pub stream: &'a gpu_sys::Stream,
    pub site: Option<&'a Arc<CallSite>>,
    pub patience: Patience,
    /// The private pool that was asked, if it was not the pool itself.
    pub arena: Option<&'a Arena>,
}

impl Pool {
    /// Other errors than out-of-memory pass through. No lock is held.
    #[cold]
    pub fn report_refusal(&self, error: Error, refused: &Refused<'_>) -> Error {
        let ErrorKind::OutOfMemory(report) = error.kind() else { return error };
        let (mut report, len) = (report.clone(), report.requested as u64);
        let recording = refused.arena.map_or(&self.recording, |arena| &arena.recording).as_ref();
        if let Some(tap) = recording.map(|it| &it.tap) {
            let mut entry = tap.entry();
            entry.push_site(refused.site);
            entry.push(Event::Refuse { len, stream: refused.stream.id(), pool: tap.pool });
        }
        if refused.patience == Patience::None {
            return error;
        }
        // The program may be about to abort. A failure has been logged.
        let _ = recording.map(|it| it.flush());
        let Some(file) = &self.oom_file else { return error };
        let mut streams = Streams::default();
        let mut snapshot = super::take(self, &mut streams);
        let kind = refused.arena.map_or_else(|| self.kind(), Arena::kind);
        let mut refusal =
            Refusal::new(len, kind, streams.index_of(refused.stream), error.to_string());
        refusal.site = refused.site.map(|site| (&**site).into());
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
        let mut claimed = lock(&self.claimed);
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
