//! A capture that other code begins and ends.

use device_cache::{Buffer, Instance, Result, View};

use crate::memory::Launcher;
use crate::pool::GraphPool;
use crate::route::Route;

/// Says that other code captures a stream. Keep it from before that begins until after it ends.
///
/// The capture allocates from the pool, and nothing that the allocator does breaks it. Its graph
/// keeps the pool and its buffers alive until the driver has destroyed it. Its launches are the
/// other code's to order.
#[derive(Debug)]
#[must_use = "the capture is announced only while this lives"]
pub struct Announcement(Route);

impl GraphPool {
    /// Announces that other code, such as cudarc's `begin_capture`, is about to capture the stream
    /// of `instance`.
    pub fn announce(&self, instance: &Instance) -> Result<Announcement> {
        Route::open(self, instance, Launcher::OtherCode).map(Announcement)
    }
}

impl Announcement {
    /// As [`Capture::keep`](crate::Capture::keep), once the capture has begun.
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        self.0.keep(buffer)
    }

    /// As [`Capture::keep_typed`](crate::Capture::keep_typed), once the capture has begun.
    pub fn keep_typed<'a, T>(&self, buffer: impl Into<View<'a, T>>) -> Result<()> {
        self.0.keep_typed(buffer.into())
    }

    /// As [`Capture::retain`](crate::Capture::retain), once the capture has begun.
    pub fn retain(&self, value: impl Send + 'static) -> Result<()> {
        Ok(self.0.capture()?.retain(value)?)
    }
}
