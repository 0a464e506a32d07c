//! The end of a copy, to poll, wait for or await.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use gpu_sys::Origin;

use super::{Fences, Watcher};
use crate::error::check_not_forked;
use crate::{Result, lock};

/// The end of some copies. It is also a [`Future`], which needs no particular runtime.
///
/// It only informs: the buffers are protected whether it is awaited, dropped or forgotten. That of
/// a captured copy is done at once, since the copy runs only when the graph is launched.
pub struct Completion(Option<Arc<Awaited>>);

pub(super) struct Awaited {
    fences: Fences,
    origin: Origin,
    watcher: Arc<Watcher>,
    /// It is set while the watcher knows of this.
    pub waker: Mutex<Option<Waker>>,
}

impl Awaited {
    pub fn is_done(&self) -> Result<bool> {
        self.all(|fence| fence.is_done())
    }

    fn all(&self, is_done: impl Fn(&super::Fence) -> Result<bool>) -> Result<bool> {
        check_not_forked(self.origin)?;
        self.fences
            .iter()
            .map(|fence| is_done(fence))
            .find(|it| it != &Ok(true))
            .unwrap_or(Ok(true))
    }
}

impl Completion {
    pub(crate) const DONE: Self = Self(None);

    pub(crate) fn new(fences: Fences, origin: Origin, watcher: &Arc<Watcher>) -> Self {
        let awaited =
            |fences| Awaited { fences, origin, watcher: watcher.clone(), waker: Mutex::default() };
        Self((!fences.is_empty()).then(|| Arc::new(awaited(fences))))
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
        let (Some(awaited), start) = (&self.0, Instant::now()) else { return Ok(true) };
        awaited.all(|fence| fence.wait(timeout.saturating_sub(start.elapsed())))
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let (Some(awaited), false) = (&self.0, self.is_done()?) else { return Poll::Ready(Ok(())) };
        let earlier = lock(&awaited.waker).replace(context.waker().clone());
        if earlier.is_none() {
            awaited.watcher.watch(awaited);
        }
        Poll::Pending
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
