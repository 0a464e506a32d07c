//! Telling other code when the work on a buffer has finished.

use std::fmt;

use gpu_sys::sync::SyncPoint;

use crate::error::{Result, check_not_forked};

/// The work that had been queued on a buffer at some moment, on all its streams.
#[derive(Clone)]
pub struct Fence(Vec<SyncPoint>);

impl Fence {
    pub(crate) fn new(points: impl Iterator<Item = SyncPoint>) -> Self {
        // Marked now, or it would also cover what the streams are given before the first question.
        Self(points.inspect(|point| drop(point.is_done())).collect())
    }

    pub(crate) fn into_points(self) -> Vec<SyncPoint> {
        self.0
    }

    /// Whether that work has finished. Never waits, and breaks no announced capture.
    pub fn is_done(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |is_done, point| {
            check_not_forked(point.timeline.device().origin())?;
            Ok(is_done && point.is_done()?)
        })
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({} streams)", self.0.len())
    }
}
