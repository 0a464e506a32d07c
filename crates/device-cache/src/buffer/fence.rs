//! Telling other code when the work on a buffer or a stream has finished.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use gpu_sys::sync::{Alarm, Deadline, SyncPoint};

use crate::error::{ErrorKind, Result, check_not_forked};

/// The work that had been queued at some moment: on a stream, or on a buffer by all its streams.
///
/// It is also a [`Future`], which needs no particular runtime. It only informs, so dropping it loses nothing.
pub struct Fence {
    points: Vec<SyncPoint>,
    alarm: Alarm,
}

impl Fence {
    pub(crate) fn new(points: impl Iterator<Item = SyncPoint>) -> Self {
        // Marked now, or it would also cover what the streams are given before the first question.
        let points = points.inspect(|point| drop(point.is_done())).collect();
        Self { points, alarm: Alarm::UNSET }
    }

    pub(crate) fn into_points(self) -> Vec<SyncPoint> {
        self.points
    }

    /// Whether that work has finished. Never waits, and breaks no announced capture.
    pub fn is_done(&self) -> Result<bool> {
        self.all(SyncPoint::is_done)
    }

    /// Waits until it has. It is an error if a capture of one of its streams hides that work.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX)?.then_some(()).ok_or_else(|| ErrorKind::Unordered.into())
    }

    /// Waits for at most `timeout`, and says whether it has finished.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let deadline = Deadline::after(timeout);
        self.all(|it| Ok(it.is_done_if_awaited()? || it.timeline.wait(it.stamp, deadline.left())?))
    }

    fn all(&self, is_done: impl Fn(&SyncPoint) -> gpu_sys::Result<bool>) -> Result<bool> {
        self.points.iter().try_fold(true, |are_done, point| {
            check_not_forked(point.timeline.device().origin())?;
            Ok(are_done && is_done(point)?)
        })
    }
}

impl Clone for Fence {
    fn clone(&self) -> Self {
        Self { points: self.points.clone(), alarm: Alarm::UNSET }
    }
}

impl Future for Fence {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let same = self.clone();
        self.alarm
            .set(context.waker(), move || same.all(SyncPoint::is_done_if_awaited) != Ok(false));
        Poll::Pending
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({} streams)", self.points.len())
    }
}
