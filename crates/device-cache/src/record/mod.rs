//! Recording a trace.
//!
//! A call only puts an [`Event`] in a queue. A thread of the recorder's own turns events into rows
//! and writes them. The queue's lock is taken last of all, and that thread takes no other.

mod event;
pub mod padding;
mod queue;
mod recorder;
mod rows;

use std::path::Path;
use std::sync::Arc;

use gpu_sys::Device;

pub(crate) use event::Event;
use event::{Declared, PoolNumber};
use queue::{Entry, Queue};
use recorder::Recorder;

use crate::{DeviceCache, FileError, Result};

/// One pool's part in a trace. The file is complete when the last of these has gone.
pub(crate) struct Recording {
    pub tap: Tap,
    recorder: Arc<Recorder>,
}

/// Where one pool's events go. It does not keep the file open.
#[derive(Clone, Debug)]
pub(crate) struct Tap {
    queue: Arc<Queue>,
    pub pool: PoolNumber,
}

impl Recording {
    /// Begins a file, as its pool 0.
    pub fn start(pattern: &Path, device: &Device) -> Result<Self, FileError> {
        let recorder = Arc::new(Recorder::start(pattern, device)?);
        Ok(Self { tap: Tap { queue: recorder.queue.clone(), pool: 0 }, recorder })
    }

    pub fn add_named_pool(&self, name: &str) -> Self {
        self.add(Declared::Named(name.into()))
    }

    pub fn add_private_pool(&self) -> Self {
        self.add(Declared::Private { parent: self.tap.pool })
    }

    /// Waits for the rows so far to be in the file, for a bounded time.
    pub fn flush(&self) -> Result<(), FileError> {
        self.tap.queue.flush()
    }

    fn add(&self, declared: Declared) -> Self {
        let tap = Tap { queue: self.tap.queue.clone(), pool: self.recorder.next_pool() };
        tap.note(Event::Pool { pool: tap.pool, declared: Box::new(declared) });
        Self { tap, recorder: self.recorder.clone() }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.tap.pool != 0 {
            self.tap.note(Event::Close { pool: self.tap.pool });
        }
    }
}

impl Tap {
    /// In a forked child it does nothing.
    pub fn note(&self, event: Event) {
        if !self.queue.origin.is_forked() {
            self.entry().push(event);
        }
    }

    /// Locks the queue. The caller has checked that this is not a forked child.
    #[inline]
    pub fn entry(&self) -> Entry<'_> {
        self.queue.entry()
    }
}

impl DeviceCache {
    /// The file that it [records](crate::Config::record) to, whose name may have got a number.
    pub fn recording_path(&self) -> Option<&Path> {
        self.pool().recording.as_ref().map(|recording| &*recording.tap.queue.path)
    }

    /// Waits until the trace has every call so far, or says why recording has stopped.
    ///
    /// The last drop and a normal exit do so too. It is needed before `_exit`, `exec` or `abort`.
    pub fn flush_recording(&self) -> Result<()> {
        self.check_not_forked()?;
        Ok(self.pool().recording.as_ref().map_or(Ok(()), Recording::flush)?)
    }
}
