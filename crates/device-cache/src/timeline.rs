//! A stream's logical clock, and how far the GPU is known to have come on it.
//!
//! A free stamps its block with the clock and calls nothing. Only when someone asks about a stamp
//! is the clock advanced and an event recorded, which then stands for all frees before it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use gpu_sys::{Device, Event, Mark, Result, Stream};

use crate::lock::lock;

/// The stamp of memory that no queued work uses.
pub(crate) const FINISHED: u64 = 0;
/// Beyond this many, the newest event is replaced, so a stuck stream does not pile them up.
const MAX_MARKS: usize = 16;

/// [`Stream::mark`] where the program has named the stream, and else [`Stream::mark_in_passing`].
type Marker = fn(&Stream) -> Result<Mark>;

#[derive(Debug)]
pub(crate) struct Timeline {
    clock: AtomicU64,
    finished: AtomicU64,
    /// The last stamp from before the open captures began. Their graphs may name later frees.
    before_captures: AtomicU64,
    device: Device,
    /// Whether its marks follow the work of all streams.
    pub covers_device: bool,
    state: Mutex<State>,
    /// How far other streams are ordered ahead of this one's next work.
    followed: Mutex<Vec<(Weak<Timeline>, u64)>>,
}

#[derive(Debug, Default)]
struct State {
    /// `None` once closed and marked: the last mark then covers all its work.
    stream: Option<Stream>,
    openings: usize,
    /// Oldest first. Each event follows the work behind all stamps up to its own.
    marks: VecDeque<(u64, Arc<Event>)>,
    /// It is closed, and the last mark could not be recorded. Unless the stream could be kept for
    /// another try, only a wait for the whole device covers the work.
    unmarked: bool,
}

/// The work that a stream had been given at some moment.
#[derive(Clone, Debug)]
pub(crate) struct Moment {
    pub timeline: Arc<Timeline>,
    pub stamp: u64,
}

impl Moment {
    pub fn now(timeline: &Arc<Timeline>) -> Self {
        Self { timeline: timeline.clone(), stamp: timeline.now() }
    }

    /// Adds it to a list that keeps only the latest moment of each timeline.
    pub fn merge_into(&self, latest: &mut Vec<Self>) {
        match latest.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &self.timeline)) {
            Some(known) => known.stamp = known.stamp.max(self.stamp),
            None => latest.push(self.clone()),
        }
    }
}

impl Timeline {
    pub fn new(device: &Device, covers_device: bool) -> Self {
        let (clock, finished) = (AtomicU64::new(FINISHED + 1), AtomicU64::new(FINISHED));
        Self {
            clock,
            finished,
            before_captures: AtomicU64::new(FINISHED),
            device: device.clone(),
            covers_device,
            state: Mutex::default(),
            followed: Mutex::default(),
        }
    }

    /// The present end of a stream that will not be named again.
    pub fn end_of(stream: &Stream) -> Moment {
        let timeline = Arc::new(Self::new(stream.device(), false));
        timeline.open(stream);
        let moment = Moment::now(&timeline);
        timeline.close();
        moment
    }

    /// A stamp for all work queued so far.
    ///
    /// Relaxed is enough. The driver orders the calls on a stream, so work queued after a mark's
    /// event is also queued after the clock was advanced for that mark.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.clock.load(Ordering::Relaxed)
    }

    /// The highest stamp known to have finished.
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    pub fn open(&self, stream: &Stream) {
        let mut state = lock(&self.state);
        state.openings += 1;
        state.stream.get_or_insert_with(|| stream.clone());
        state.unmarked = false;
    }

    /// After the last opening is closed, a stream that other code may destroy is never named again.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.openings -= 1;
        if state.openings == 0 {
            state.unmarked = self.mark(&mut state, Stream::mark) != Ok(true);
            let can_retry = !self.covers_device || self.device.has_device_events();
            let is_needed = state.unmarked && can_retry;
            state.stream.take_if(|stream| !(is_needed && stream.may_be_kept()));
        }
    }

    pub fn check_not_forked(&self) -> crate::Result<()> {
        crate::error::check_not_forked(self.device.origin())
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).openings == 0
    }

    /// Whether `stamp` has finished. If not, a later call will see when it has. Never waits.
    pub fn poll(&self, stamp: u64) -> Result<bool> {
        if self.finished() < stamp {
            self.mark_covering(stamp, Stream::mark_in_passing)?;
        }
        Ok(self.finished() >= stamp)
    }

    /// Marks the work queued so far, for a caller that is about to capture the stream.
    pub fn mark_now(&self) -> Result<()> {
        self.mark_covering(self.now(), Stream::mark).map(drop)
    }

    /// Notes that a capture is about to begin.
    pub fn note_capture(&self) {
        if !self.device.has_open_capture() {
            self.before_captures
                .store(self.clock.fetch_add(1, Ordering::AcqRel), Ordering::Release);
        }
    }

    /// Waits once for all the timelines of a device, without breaking a capture. What was freed
    /// during a capture that is still open stays unfinished.
    pub fn wait_for_all(timelines: &[Arc<Self>], device: &Device) -> Result<()> {
        let stamp_of = |it: &Arc<Self>| {
            let now = it.clock.fetch_add(1, Ordering::AcqRel);
            if device.has_open_capture() { it.before_captures.load(Ordering::Acquire) } else { now }
        };
        let stamps: Vec<_> = timelines.iter().map(stamp_of).collect();
        device.wait_for_queued_work()?;
        timelines.iter().zip(stamps).for_each(|(it, stamp)| it.finish_after_device_wait(stamp));
        Ok(())
    }

    /// Waits for the work queued so far, for at most `timeout`, and says whether it finished.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let stamp = self.now();
        let covering = self.mark_covering(stamp, Stream::mark_in_passing)?;
        let is_covered = covering.is_some() || self.finished() >= stamp;
        // A stream under capture has only the marks from before that.
        if let Some((stamp, event)) = covering.or_else(|| lock(&self.state).marks.back().cloned())
            && !timeout.is_zero()
            && event.wait_timeout(timeout)?
        {
            self.finish(stamp);
        }
        if !is_covered && !self.is_capturing()? {
            self.wait_for_device(timeout)?;
        }
        self.poll(stamp)
    }

    /// Makes `other` wait for `stamp` on the GPU. Returns the highest stamp now ordered before it.
    pub fn order_before(&self, other: &Stream, stamp: u64) -> Result<u64> {
        match self.mark_covering(stamp, Stream::mark)? {
            Some((stamp, event)) => other.wait_event(&event).map(|()| stamp),
            None => Ok(self.finished()),
        }
    }

    /// Makes `stream`, which is this timeline's, wait for `moment`, and remembers that. Returns the
    /// highest stamp that it now follows, which is lower if no event could be recorded.
    pub fn follow(&self, stream: &Stream, moment: &Moment) -> Result<u64> {
        let stamp = moment
            .timeline
            .order_before(stream, moment.stamp)?
            .max(self.followed(&moment.timeline));
        let mut followed = lock(&self.followed);
        followed.retain(|(other, _)| {
            other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(&moment.timeline)
        });
        followed.push((Arc::downgrade(&moment.timeline), stamp));
        Ok(stamp)
    }

    /// The highest stamp of `other` that has finished, or is ordered ahead of this stream's next work.
    pub fn followed(&self, other: &Timeline) -> u64 {
        if std::ptr::eq(self, other) {
            return self.now();
        }
        let followed = lock(&self.followed);
        let known = followed.iter().find(|(timeline, _)| std::ptr::eq(timeline.as_ptr(), other));
        known.map_or(FINISHED, |&(_, stamp)| stamp).max(other.finished())
    }

    pub fn follows(&self, moment: &Moment) -> bool {
        self.followed(&moment.timeline) >= moment.stamp
    }

    /// The earliest pending mark that covers `stamp`, recorded now if there is none.
    fn mark_covering(&self, stamp: u64, marker: Marker) -> Result<Option<(u64, Arc<Event>)>> {
        let mut state = lock(&self.state);
        while let Some((marked, event)) = state.marks.front()
            && event.is_done()?
        {
            self.finish(*marked);
            state.marks.pop_front();
        }
        if self.finished() >= stamp {
            return Ok(None);
        }
        if state.marks.back().is_none_or(|&(marked, _)| marked < stamp)
            && (!state.unmarked || state.stream.is_some())
            && self.mark(&mut state, marker)?
            && state.openings == 0
        {
            (state.unmarked, state.stream) = (false, None);
        }
        Ok(state.marks.iter().find(|&&(marked, _)| marked >= stamp).cloned())
    }

    /// Advances the clock, and leaves a mark for the stamps behind it unless they have finished.
    /// Says whether the stream allowed that.
    fn mark(&self, state: &mut State, marker: Marker) -> Result<bool> {
        let stamp = self.clock.fetch_add(1, Ordering::AcqRel);
        let mark = |it: &Stream| if self.covers_device { self.device.mark() } else { marker(it) };
        match (state.stream.as_ref().map(mark).transpose()?, state.marks.back_mut()) {
            (Some(Mark::Pending(event)), _) => {
                state.marks.truncate(MAX_MARKS - 1);
                state.marks.push_back((stamp, Arc::new(event)));
            }
            (None, Some((last, _))) => *last = stamp,
            (Some(Mark::Finished) | None, _) => {
                self.finish(stamp);
                state.marks.clear();
            }
            (Some(_), _) => return Ok(false),
        }
        Ok(true)
    }

    fn is_capturing(&self) -> Result<bool> {
        lock(&self.state).stream.as_ref().map_or(Ok(false), Stream::is_capturing)
    }

    fn wait_for_device(&self, timeout: Duration) -> Result<()> {
        let stamp = self.clock.fetch_add(1, Ordering::AcqRel);
        // An old driver can only wait without a bound.
        if !timeout.is_zero() && self.device.synchronize_timeout(timeout)? {
            self.finish_after_device_wait(stamp);
        }
        Ok(())
    }

    fn finish_after_device_wait(&self, stamp: u64) {
        self.finish(stamp);
        let mut state = lock(&self.state);
        // A clock that has moved means that the stream was opened and closed again meanwhile.
        if state.unmarked && self.now() == stamp + 1 {
            (state.unmarked, state.stream) = (false, None);
            state.marks.clear();
        }
    }

    fn finish(&self, stamp: u64) {
        self.finished.fetch_max(stamp, Ordering::AcqRel);
    }
}
