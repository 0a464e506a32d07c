//! Choosing the frames that stand for a call site.

use vramp_trace::{Frame, Site};

/// What blocks are grouped by.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct Label {
    tag: Option<String>,
    /// The innermost frame of the program's own code, or else of any.
    own: Option<String>,
    /// The innermost frame of Python, if that is in a library.
    within: Option<String>,
}

#[derive(serde::Serialize)]
pub struct Stack {
    label: Label,
    frames: Vec<String>,
}

impl Label {
    pub fn new(site: Option<&Site>) -> Self {
        let Some(site) = site else { return Self::default() };
        let mut python = site.frames().iter().filter(|frame| is_python(frame));
        let innermost = python.clone().next().or(site.frames().first());
        let own = python.find(|frame| !is_library(frame)).or(innermost);
        Self {
            tag: site.tag().map(Into::into),
            own: own.map(short),
            within: innermost.filter(|_| innermost != own).map(short),
        }
    }
}

impl Stack {
    pub fn new(site: Option<&Site>) -> Self {
        let frames = site.iter().flat_map(|site| site.frames()).map(ToString::to_string);
        Self { label: Label::new(site), frames: frames.collect() }
    }
}

/// PyTorch mixes C++ frames in, of which the innermost are always those of its allocator.
fn is_python(frame: &Frame) -> bool {
    frame.file().ends_with(".py") || frame.file().starts_with('<')
}

fn is_library(frame: &Frame) -> bool {
    ["-packages/", "lib/python", "<frozen "].iter().any(|part| frame.file().contains(part))
}

fn short(frame: &Frame) -> String {
    let text = frame.to_string();
    text.split_once("-packages/").map_or(&*text, |(_, rest)| rest).into()
}
