//! Why a command stops early, and the exit code for that.

use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(&'static str),
    #[error("{0}; `--backend sim` needs no GPU")]
    NoGpu(gpu_sys::Error),
    #[error("{path}: {1}{advice}", advice = advice(.1), path = .0.display())]
    File(PathBuf, vramp_trace::Error),
    #[error("{path}: cannot read: {1}", path = .0.display())]
    Unreadable(PathBuf, std::io::Error),
    #[error("{path}: cannot write: {1}", path = .0.display())]
    Unwritable(PathBuf, std::io::Error),
    #[error("{}: {place}: {cause}", path.display())]
    Impossible { path: PathBuf, place: vramp_trace::Place, cause: String },
    #[error(transparent)]
    Config(#[from] device_cache::ConfigError),
    #[error(transparent)]
    Driver(#[from] gpu_sys::Error),
    #[error(transparent)]
    Cache(#[from] device_cache::Error),
    #[error(transparent)]
    Sleep(#[from] gpu_sleep::Error),
    #[error("cannot make a temporary folder: {0}")]
    NoFolder(std::io::Error),
    #[error("{path}: cannot run: {1}", path = .0.display())]
    CannotRun(PathBuf, std::io::Error),
    #[error("{path}: cannot write: {1}; VRAMP_CACHE_DIR can name another folder", path = .0.display())]
    NoCache(PathBuf, std::io::Error),
    #[error("{0}: {1}")]
    Check(String, String),
    #[error("cannot write the result: {0}")]
    Output(std::io::Error),
}

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        match self {
            Self::Usage(_)
            | Self::Config(_)
            | Self::NoGpu(_)
            | Self::File(..)
            | Self::Unreadable(..)
            | Self::Unwritable(..)
            | Self::Impossible { .. } => ExitCode::from(2),
            Self::Driver(_)
            | Self::Cache(_)
            | Self::Sleep(_)
            | Self::NoFolder(_)
            | Self::CannotRun(..)
            | Self::NoCache(..)
            | Self::Check(..)
            | Self::Output(_) => ExitCode::FAILURE,
        }
    }
}

fn advice(error: &vramp_trace::Error) -> &'static str {
    match error.cause() {
        vramp_trace::Cause::SeveralDevices(_) => " with --device",
        _ => "",
    }
}
