//! Recording a trace.
//!
//! A call only puts a [`Row`] in a queue. A thread of the recorder's own formats the rows and writes
//! them, and takes no lock but the queue's.

mod queue;
mod recorder;
mod row;
mod writer;

use std::path::Path;
use std::sync::Arc;

use gpu_sys::Device;

use queue::{Entry, Queue};
use recorder::Recorder;
pub(crate) use row::Row;
use row::{Declared, PoolNumber};

use crate::error::FileError;

/// One pool's part in a trace. The file is complete when the last of these has gone.
pub(crate) struct Recording {
    pub tap: Tap,
    recorder: Arc<Recorder>,
}

/// Where one pool's rows go. It does not keep the file open.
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

    pub fn add_named_pool(&self, name: &str, is_region: bool) -> Self {
        self.add(Declared::Named { name: name.into(), is_region })
    }

    pub fn add_private_pool(&self) -> Self {
        self.add(Declared::Private { parent: self.tap.pool })
    }

    fn add(&self, declared: Declared) -> Self {
        let tap = Tap { queue: self.tap.queue.clone(), pool: self.recorder.next_pool() };
        tap.note(Row::Pool { pool: tap.pool, declared: Box::new(declared) });
        Self { tap, recorder: self.recorder.clone() }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.tap.pool != 0 {
            self.tap.note(Row::Close { pool: self.tap.pool });
        }
    }
}

impl Tap {
    /// In a forked child it does nothing.
    pub fn note(&self, row: Row) {
        if !self.queue.origin.is_forked() {
            self.entry().push(row);
        }
    }

    pub fn path(&self) -> &Path {
        &self.queue.path
    }

    /// Waits for the rows so far to be in the file, for a bounded time.
    pub fn flush(&self) -> Result<(), FileError> {
        self.queue.flush()
    }

    /// Locks the queue. The caller has checked that this is not a forked child.
    #[inline]
    pub fn entry(&self) -> Entry<'_> {
        self.queue.entry()
    }
}
