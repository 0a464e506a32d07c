//! Timelines for streams that a caller only names from time to time.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::sync_point::SyncPoint;
use super::timeline::{Scope, Timeline};
use crate::lock::{Mutex, rank};
use crate::{Mark, Result, Stream, StreamId};

/// One timeline for each stream of a driver, for as long as some point lies on it.
///
/// Each point has an event of its own, so a wait for it does not cover later work. The points of
/// one stream finish in order, so a poll ends at the first unfinished event however many follow.
#[derive(Debug, Default)]
pub struct StreamTimelines(Mutex<rank::Leaf, FxHashMap<StreamId, Weak<Timeline>>>);

impl StreamTimelines {
    /// The present end of a stream that the program has just named, or `None` if that has been
    /// reached. It cannot fail, because the work is queued already.
    pub fn end_of(&self, stream: &Stream) -> Option<SyncPoint> {
        self.marked_by(Stream::mark, stream)
    }

    /// The same for a stream that it has not named, and which another thread may be capturing.
    pub fn end_in_passing(&self, stream: &Stream) -> Option<SyncPoint> {
        // A stream that may not be kept cannot be marked later.
        let marker = if stream.may_be_kept() { Stream::mark_in_passing } else { Stream::mark };
        self.marked_by(marker, stream)
    }

    fn marked_by(&self, marker: fn(&Stream) -> Result<Mark>, stream: &Stream) -> Option<SyncPoint> {
        let timeline = self.of(stream);
        let stamp = timeline.mark_end_of(stream, marker);
        Some(SyncPoint { timeline, stamp }).filter(|point| !point.is_known_done())
    }

    fn of(&self, stream: &Stream) -> Arc<Timeline> {
        let mut known = self.0.lock();
        known.get(&stream.id()).and_then(Weak::upgrade).unwrap_or_else(|| {
            if known.len() == known.capacity() {
                known.retain(|_, timeline| timeline.strong_count() > 0);
            }
            let timeline = Timeline::new(stream.device(), Scope::Stream);
            known.insert(stream.id(), Arc::downgrade(&timeline));
            timeline
        })
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sim::Simulator;
    use crate::{Call, CaptureMode};

    const LONG: Duration = Duration::from_secs(20);

    #[test]
    fn a_wait_covers_no_later_work_and_a_poll_asks_for_one_event() {
        let (simulator, timelines) = (Simulator::new(), StreamTimelines::default());
        let stream = simulator.driver().device(0).unwrap().new_stream().unwrap();
        let (mut gates, points): (Vec<_>, Vec<_>) = (0..200)
            .map(|_| (stream.hold(LONG).unwrap(), timelines.end_of(&stream).unwrap()))
            .unzip();
        let before = simulator.calls(Call::QueryEvent);
        assert_eq!(points[199].is_done(), Ok(false));
        assert_eq!(simulator.calls(Call::QueryEvent) - before, 1);

        gates.drain(..100);
        let wait = |point: &SyncPoint, timeout| point.timeline.wait_by_event(point.stamp, timeout);
        assert_eq!(wait(&points[99], LONG), Ok(Some(true)));
        assert_eq!(wait(&points[100], Duration::ZERO), Ok(Some(false)));
    }

    #[test]
    fn a_point_with_no_event_is_finished_by_a_bounded_wait_for_the_device() {
        let device = Simulator::new().driver().device(0).unwrap();
        let owner = device.new_stream().unwrap();
        // SAFETY: `owner` outlives it.
        let borrowed = unsafe { device.borrow_stream(owner.as_raw()) }.unwrap();
        let capture = owner.begin_capture(CaptureMode::Relaxed).unwrap();
        let point = StreamTimelines::default().end_of(&borrowed).unwrap();
        drop(capture);
        assert_eq!(point.timeline.wait_by_event(point.stamp, LONG), Ok(None));
        assert_eq!(device.synchronize_timeout(LONG), Ok(true));
        assert_eq!(point.is_done(), Ok(true));
    }
}
