//! What can go wrong.

/// The result of a framework's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A framework's call that has failed, and changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cache or the driver has failed.
    #[error(transparent)]
    Cache(#[from] device_cache::Error),
    /// The call names a pool, a route or a capture that is not there.
    #[error("{0}")]
    Invalid(String),
    /// Something still uses the pool.
    #[error("{0}")]
    InUse(&'static str),
}

impl From<gpu_sys::Error> for Error {
    fn from(error: gpu_sys::Error) -> Self {
        Self::Cache(error.into())
    }
}
