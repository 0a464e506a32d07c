//! Using a buffer in a capture, and outside one after a graph has.

use std::sync::Arc;

use gpu_sys::{OpenCapture, RawStream, Stream};

use super::{DeviceGraphs, PrivateBlock, Tie};
use crate::{Buffer, CaptureError, Instance, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A stream of a capture that touches a buffer.
pub(crate) enum Toucher {
    Named(Stream),
    /// One that may be destroyed after the access, so that nothing can wait for it.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only cudarc lends such streams"))]
    Stranger(RawStream),
}

#[derive(Default)]
pub(super) struct Touchers {
    writer: Option<Toucher>,
    /// Those that have waited for the writer, and read since.
    readers: Vec<Toucher>,
}

impl Toucher {
    fn raw(&self) -> RawStream {
        match self {
            Self::Named(stream) => stream.as_raw(),
            Self::Stranger(raw) => *raw,
        }
    }

    fn named(&self) -> Option<&Stream> {
        if let Self::Named(stream) = self { Some(stream) } else { None }
    }
}

impl Touchers {
    pub fn written_by(writer: Toucher) -> Self {
        Self { writer: Some(writer), readers: Vec::new() }
    }

    /// Notes an access, after making it `wait` for those that conflict with it.
    fn add(
        &mut self,
        by: Toucher,
        access: Access,
        wait: impl Fn(&Stream) -> Result<()>,
    ) -> Result<()> {
        let is_known = self.writer.iter().chain(&self.readers).any(|it| it.raw() == by.raw());
        let writer = self.writer.iter().filter(|_| !is_known);
        let readers = self.readers.iter().filter(|_| access == Access::Write);
        for earlier in writer.chain(readers).filter(|earlier| earlier.raw() != by.raw()) {
            wait(earlier.named().ok_or(CaptureError::Unordered)?)?;
        }
        match access {
            Access::Write => *self = Self::written_by(by),
            Access::Read if is_known => {}
            Access::Read => self.readers.push(by),
        }
        Ok(())
    }
}

impl Buffer {
    /// Notes that the capture on `stream` uses the buffer, on `lane` if that can be named later.
    pub(crate) fn use_in(
        &self,
        capture: &OpenCapture,
        stream: &Stream,
        lane: Option<&Stream>,
    ) -> Result<()> {
        match self.private().filter(|block| block.born_in == Some(capture.id())) {
            _ if self.is_empty() => {}
            Some(block) => block.open_use(lane),
            None => self.tie().hold(capture, stream, self.general())?,
        }
        Ok(())
    }

    /// As `use_in`, and orders `stream`, which is `by`, after the capture's conflicting accesses.
    pub(crate) fn access_in(
        &self,
        capture: &OpenCapture,
        (stream, by): (&Stream, Toucher),
        access: Access,
    ) -> Result<()> {
        self.use_in(capture, stream, by.named())?;
        let wait =
            |earlier: &Stream| DeviceGraphs::of(stream.device()).wait_in(capture, stream, earlier);
        let add = |tie: &Arc<Tie>| tie.with_touchers(capture.id(), |it| it.add(by, access, wait));
        self.existing_tie().map_or(Ok(()), add)
    }

    /// Prepares for work on the buffer outside any capture.
    pub(crate) fn catch_up(&self) -> Result<()> {
        self.private().map_or(Ok(()), |block| block.catch_up(self.stream()))
    }

    /// As [`free_on`](Self::free_on) for a stream of a capture, after its use is declared.
    pub(crate) fn hand_over_in(&self, capture: &OpenCapture, to: &Instance) -> Result<()> {
        // The graph keeps any other buffer, so its memory is not reused.
        let Some(block) = self.private().filter(|it| it.born_in == Some(capture.id())) else {
            return Ok(());
        };
        let (graphs, to) = (&self.lease().pool.family.graphs, to.stream());
        let users = block.close_uses(|user| user.id() != to.id());
        users.iter().try_for_each(|user| graphs.wait_in(capture, to, user))
    }

    pub(crate) fn tie(&self) -> &Arc<Tie> {
        self.general().tie.get_or_init(|| Tie::new(self.stream()))
    }

    #[inline]
    pub(crate) fn existing_tie(&self) -> Option<&Arc<Tie>> {
        self.existing_general()?.tie.get()
    }

    pub(crate) fn private(&self) -> Option<&PrivateBlock> {
        self.existing_general()?.private.as_deref()
    }
}
