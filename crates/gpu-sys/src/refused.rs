//! An error that gives back what the failed call was to consume.

use std::error::Error;
use std::fmt;

/// A failure, with the value that the call took. Each crate has a name for it with its own error `E`.
pub struct Refused<T, E> {
    error: E,
    value: Box<T>,
}

impl<T, E> Refused<T, E> {
    /// Returns `value` with `error`.
    pub fn new(error: impl Into<E>, value: T) -> Self {
        Self { error: error.into(), value: Box::new(value) }
    }

    /// What went wrong.
    pub fn error(&self) -> &E {
        &self.error
    }

    /// The value, as it was.
    pub fn into_inner(self) -> T {
        *self.value
    }

    /// What went wrong. The value is dropped.
    pub fn into_error(self) -> E {
        self.error
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.error).finish()
    }
}

impl<T, E: fmt::Display> fmt::Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: Error> Error for Refused<T, E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.error.source()
    }
}
