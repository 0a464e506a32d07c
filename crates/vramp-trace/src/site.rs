//! Where a block was allocated.

use std::fmt;
use std::sync::Arc;

/// A call site, as far as a file tells it. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    tag: Option<Arc<str>>,
    frames: Arc<[Frame]>,
}

/// One call on a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub(crate) file: Arc<str>,
    pub(crate) line: Option<u64>,
    pub(crate) column: Option<u64>,
    pub(crate) function: Option<Arc<str>>,
}

impl Site {
    pub(crate) fn new(tag: Option<Arc<str>>, frames: Arc<[Frame]>) -> Option<Self> {
        (tag.is_some() || !frames.is_empty()).then_some(Self { tag, frames })
    }

    /// `location` is a file with its line, as Rust prints them.
    pub(crate) fn from_location(
        tag: Option<impl Into<Arc<str>>>,
        location: Option<impl Into<Arc<str>>>,
    ) -> Option<Self> {
        let frame = location.map(|it| Frame::at(&it.into()));
        Self::new(tag.map(Into::into), frame.into_iter().collect())
    }

    /// The label that the program gave its allocations.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    /// The stack, from the innermost call outwards.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }
}

impl Frame {
    fn at(location: &str) -> Self {
        let split = || {
            let (rest, column) = location.rsplit_once(':')?;
            let (file, line) = rest.rsplit_once(':')?;
            Some((file, Some(line.parse().ok()?), Some(column.parse().ok()?)))
        };
        let (file, line, column) = split().unwrap_or((location, None, None));
        Self { file: file.into(), line, column, function: None }
    }

    /// The source file.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The line in it.
    pub fn line(&self) -> Option<u64> {
        self.line
    }

    /// The function that makes the call. Rust programs record none.
    pub fn function(&self) -> Option<&str> {
        self.function.as_deref()
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        self.line.iter().chain(&self.column).try_for_each(|number| write!(f, ":{number}"))?;
        self.function.iter().try_for_each(|function| write!(f, " in {function}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Frame;

    #[test]
    fn a_location_is_split_only_if_it_ends_with_a_line_and_a_column() {
        let cases = [("a:b/c.rs:12:5", "a:b/c.rs", Some(12)), ("c.rs:12", "c.rs:12", None)];
        for (location, file, line) in cases {
            let frame = Frame::at(location);
            assert_eq!((frame.file(), frame.line(), &*frame.to_string()), (file, line, location));
        }
    }
}
