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
        let frame = location.map(|it| Frame { file: it.into(), line: None, function: None });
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
    /// The source file. For a Rust program the line is part of it.
    pub fn file(&self) -> &str {
        &self.file
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        self.function.iter().try_for_each(|function| write!(f, " in {function}"))
    }
}
