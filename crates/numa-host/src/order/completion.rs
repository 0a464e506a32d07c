//! The end of a copy, to poll, wait for or await.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use gpu_sys::Origin;
use gpu_sys::sync::{Alarm, Deadline, SyncPoint};

use crate::error::check_not_forked;
use crate::{ErrorKind, Result};

/// The end of some copies. It is also a [`Future`], which needs no particular runtime.
///
/// It only informs: the buffers are protected whether it is awaited, dropped or forgotten. That of
/// a captured copy is done at once, since the copy runs only when the graph is launched.
pub struct Completion(Option<Arc<Awaited>>, Alarm);

struct Awaited {
    points: Vec<Arc<SyncPoint>>,
    origin: Origin,
}

impl Awaited {
    fn is_done(&self) -> Result<bool> {
        self.all(|point| Ok(point.is_done()?))
    }

    fn all(&self, is_done: impl Fn(&SyncPoint) -> Result<bool>) -> Result<bool> {
        check_not_forked(self.origin)?;
        self.points
            .iter()
            .map(|point| is_done(point))
            .find(|it| it != &Ok(true))
            .unwrap_or(Ok(true))
    }
}

impl Completion {
    pub(crate) const DONE: Self = Self(None, Alarm::UNSET);

    pub(crate) fn new(points: Vec<Arc<SyncPoint>>, origin: Origin) -> Self {
        Self((!points.is_empty()).then(|| Arc::new(Awaited { points, origin })), Alarm::UNSET)
    }

    /// Whether the copies have finished. Never waits.
    pub fn is_done(&self) -> Result<bool> {
        self.0.as_ref().map_or(Ok(true), |awaited| awaited.is_done())
    }

    /// Waits until they have.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX).map(drop)
    }

    /// Waits for at most `timeout`, and says whether they have finished.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let (Some(awaited), deadline) = (&self.0, Deadline::after(timeout)) else {
            return Ok(true);
        };
        awaited.all(|point| wait_by_event(point, deadline.left()))
    }
}

/// Waits for at most `timeout`, and never for later work. It is an error if no event follows the work.
pub(crate) fn wait_by_event(point: &SyncPoint, timeout: Duration) -> Result<bool> {
    point.timeline.wait_by_event(point.stamp, timeout)?.ok_or_else(|| ErrorKind::Unordered.into())
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let (Some(awaited), false) = (self.0.clone(), self.is_done()?) else {
            return Poll::Ready(Ok(()));
        };
        let is_due = move || awaited.all(|point| Ok(point.is_done_if_awaited()?)) != Ok(false);
        self.1.set(context.waker(), is_due);
        Poll::Pending
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
