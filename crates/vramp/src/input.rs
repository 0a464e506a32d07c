//! The file that a command reads, once or several times.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressDrawTarget};
use vramp_trace::{Contents, Format, History, MANY_LIVE_BLOCKS, Op, Reader, Still};

use crate::failure::Failure;
use crate::progress::{self, Part, Whole};

const CALLS_PER_UPDATE: u64 = 256;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A trace, an RMM log or a PyTorch snapshot, plain or gzipped
    pub file: PathBuf,
    /// Which device of a PyTorch snapshot to take, if it has several
    #[arg(long, value_name = "N")]
    device: Option<u64>,
}

impl Args {
    pub fn of(file: &Path) -> Self {
        Self { file: file.into(), device: None }
    }
}

pub struct Input {
    args: Args,
    /// Unknown for a pipe, which can be read only once.
    len: Option<u64>,
    /// Set by the first pass. A snapshot is parsed once, however often it is gone through.
    history: OnceLock<Option<History>>,
    progress: Whole,
}

/// What a pass is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Reading,
    Replaying,
}

pub enum Opened {
    Calls(Pass),
    Still(Still),
}

/// One pass through a file's calls.
pub struct Pass {
    pub reader: Reader<'static>,
    path: PathBuf,
    progress: Part,
    /// Counts the bytes that were read. It is shown only for a pipe.
    bytes: ProgressBar,
    calls_left: u64,
    /// Whether it is still to look ahead, if it meets [`MANY_LIVE_BLOCKS`].
    may_look_ahead: bool,
}

impl Purpose {
    fn label(self) -> &'static str {
        match self {
            Self::Reading => "reading",
            Self::Replaying => "replaying",
        }
    }

    /// Its part of the progress bar, which is about its share of the time.
    fn weight(self) -> u64 {
        match self {
            Self::Reading => 1000,
            Self::Replaying => 4000,
        }
    }
}

impl Input {
    /// `passes` are those that the command expects to make, which share one progress bar.
    pub fn open(args: &Args, passes: &[Purpose]) -> Result<Self, Failure> {
        let unreadable = |error| Failure::Unreadable(args.file.clone(), error);
        let metadata = args.file.metadata().map_err(unreadable)?;
        if metadata.is_dir() {
            return Err(unreadable(std::io::ErrorKind::IsADirectory.into()));
        }
        let len = metadata.is_file().then_some(metadata.len());
        let progress = match len {
            Some(_) => Whole::new(passes.iter().map(|pass| pass.weight()).sum()),
            None => Whole::hidden(),
        };
        Ok(Self { args: args.clone(), len, history: OnceLock::new(), progress })
    }

    pub fn name(&self) -> String {
        self.args.file.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn read(&self, purpose: Purpose) -> Result<Opened, Failure> {
        let path = self.args.file.clone();
        let progress = self.progress.part(purpose.label(), purpose.weight());
        let bytes = match self.len {
            Some(len) => ProgressBar::with_draw_target(Some(len), ProgressDrawTarget::hidden()),
            None => progress::byte_counter(),
        };
        let reader = match self.history.get().and_then(Option::as_ref) {
            Some(history) => history.reader(),
            None => match self.contents(&bytes)? {
                Contents::Still(still) => return Ok(Opened::Still(still)),
                calls => calls.into_reader().map_err(|error| Failure::File(path.clone(), error))?,
            },
        };
        if self.args.device.is_some() && reader.format() != Format::Torch {
            return Err(Failure::Usage("--device is only for a PyTorch snapshot"));
        }
        let is_first = self.history.set(reader.history()).is_ok();
        let may_look_ahead = is_first && self.len.is_some();
        Ok(Opened::Calls(Pass {
            reader,
            path,
            progress,
            bytes,
            calls_left: u64::MAX,
            may_look_ahead,
        }))
    }

    /// As `read`, for a command that needs calls.
    pub fn pass(&self, purpose: Purpose) -> Result<Pass, Failure> {
        match self.read(purpose)? {
            Opened::Calls(pass) => Ok(pass),
            Opened::Still(still) => Err(Failure::File(self.args.file.clone(), still.into())),
        }
    }

    /// For a command that makes several passes.
    pub fn repeatable(self) -> Result<Self, Failure> {
        self.len.map(|_| self).ok_or(Failure::Usage(
            "this command reads its input several times, so it needs a file and not a pipe",
        ))
    }

    fn contents(&self, bytes: &ProgressBar) -> Result<Contents<'static>, Failure> {
        let Args { file: path, device } = &self.args;
        let file = bytes.wrap_read(open(path)?);
        let contents = match self.len {
            Some(_) => Contents::read_file(file, *device),
            None => Contents::read_pipe(file, *device),
        };
        contents.map_err(|error| Failure::File(path.clone(), error))
    }
}

fn open(path: &Path) -> Result<File, Failure> {
    File::open(path).map_err(|error| Failure::Unreadable(path.into(), error))
}

impl Pass {
    /// A recording may still be growing, and all passes must see the same calls.
    pub fn up_to(self, calls: u64) -> Self {
        Self { calls_left: calls, ..self }
    }

    pub fn next(&mut self) -> Result<Option<Op>, Failure> {
        let Some(calls_left) = self.calls_left.checked_sub(1) else { return Ok(None) };
        self.calls_left = calls_left;
        if calls_left.is_multiple_of(CALLS_PER_UPDATE) {
            self.show_progress();
        }
        let unusable = |error| Failure::File(self.path.clone(), error);
        let op = self.reader.next().transpose().map_err(unusable)?;
        if self.may_look_ahead && matches!(op, Some(Op::Alloc { slot: MANY_LIVE_BLOCKS, .. })) {
            self.may_look_ahead = false;
            vramp_trace::check_live_blocks(open(&self.path)?).map_err(unusable)?;
        }
        Ok(op)
    }

    fn show_progress(&mut self) {
        match (self.reader.progress(), self.bytes.length()) {
            (Some((steps, all)), _) => self.progress.advance_to(steps as u64, all as u64),
            (None, Some(len)) => self.progress.advance_to(self.bytes.position(), len),
            (None, None) => {}
        }
    }

    /// The error for a call that no program could have made where the last one stands.
    pub fn impossible(&self, cause: String) -> Failure {
        Failure::Impossible { path: self.path.clone(), place: self.reader.place(), cause }
    }
}
