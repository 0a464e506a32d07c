//! A point on a timeline.

use std::sync::Arc;

use super::timeline::{Scope, Timeline};
use crate::{Device, ErrorKind, Result, Stream};

/// The work that a stream had been given at some moment.
#[derive(Clone, Debug)]
pub struct SyncPoint {
    /// The stream's clock.
    pub timeline: Arc<Timeline>,
    /// Its reading at that moment.
    pub stamp: u64,
}

impl SyncPoint {
    /// The work queued so far. It calls nothing: an event is recorded when someone first asks, and
    /// then covers later work too.
    pub fn now(timeline: &Arc<Timeline>) -> Self {
        Self { timeline: timeline.clone(), stamp: timeline.now() }
    }

    /// As [`now`](Self::now), with an event of its own that is recorded at once, if the stream allows.
    pub fn marked_now(timeline: &Arc<Timeline>) -> Self {
        let point = Self::now(timeline);
        // After a failure the next question tries again, and reports it.
        let _ = timeline.mark_in_passing(point.stamp);
        point
    }

    /// The present end of a stream that has no timeline.
    pub fn end_of(stream: &Stream) -> Self {
        let timeline = Timeline::new(stream.device(), Scope::Stream);
        timeline.open(stream);
        let point = Self::now(&timeline);
        timeline.close();
        point
    }

    /// The present end of all streams of a device, destroyed ones too.
    pub fn end_of_device(device: &Device) -> Self {
        Self::marked_now(&Timeline::new(device, Scope::UnnamedStream))
    }

    /// Whether the work has finished. Never waits.
    pub fn is_done(&self) -> Result<bool> {
        self.timeline.poll(self.stamp)
    }

    /// The same, as [`Timeline::poll_awaited`] asks.
    pub fn is_done_if_awaited(&self) -> Result<bool> {
        self.timeline.poll_awaited(self.stamp)
    }

    /// Whether an earlier question has shown that. It calls nothing.
    pub fn is_known_done(&self) -> bool {
        self.timeline.finished() >= self.stamp
    }

    /// Whether the work can touch no memory any more: it has finished, or its device is lost.
    pub fn is_over(&self) -> bool {
        self.is_done().unwrap_or_else(|error| error.kind() == ErrorKind::DeviceLost)
    }

    /// Whether it is known to be done, or is ordered ahead of the next work on `later`'s stream.
    pub fn precedes(&self, later: &Timeline) -> bool {
        later.followed(&self.timeline) >= self.stamp
    }

    /// Adds it to a list that keeps only the latest point of each timeline, and none that is known
    /// to be done.
    pub fn merge_into(&self, latest: &mut Vec<Self>) {
        latest.retain(|known| !known.is_known_done());
        match latest.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &self.timeline)) {
            Some(known) => known.stamp = known.stamp.max(self.stamp),
            None => latest.push(self.clone()),
        }
    }
}
