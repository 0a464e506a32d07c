//! Keeping another library's error inside one of ours, which can be cloned and compared.

use std::error::Error;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// A message, and as its [`source`](Error::source) the error that has led to it, if any. Two are equal if
/// their messages are.
#[derive(Clone, Debug)]
pub struct Cause {
    message: Box<str>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Cause {
    /// `message` should say what `source` does, since many programs print only the outermost error.
    pub fn new(message: impl Into<Box<str>>, source: impl Error + Send + Sync + 'static) -> Self {
        Self { message: message.into(), source: Some(Arc::new(source)) }
    }

    /// With the message of `source`.
    pub fn of(source: impl Error + Send + Sync + 'static) -> Self {
        Self::new(source.to_string(), source)
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        Self { message: message.into(), source: None }
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self { message: message.into(), source: None }
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        self.message == other.message
    }
}

impl Eq for Cause {}

// An error is only read, so a panic cannot leave one half changed.
impl UnwindSafe for Cause {}
impl RefUnwindSafe for Cause {}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for Cause {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
