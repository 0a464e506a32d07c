//! A stream's logical clock, and how far the GPU is known to have come on it.
//!
//! A free stamps its block with the clock and calls nothing. Only when someone asks about a stamp
//! is the clock advanced and an event recorded. That *mark* then stands for all stamps before it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Deadline;
use crate::device::FutureWait;
use crate::lock::{Mutex, rank};
use crate::{Attachment, Device, Event, Mark, OpenCapture, Result, Stream};

/// The stamp of memory that no queued work uses.
pub const FINISHED: u64 = 0;
/// Beyond this many marks, a poll replaces the newest, so a stuck stream does not pile up events.
const MAX_POLL_MARKS: usize = 16;
/// Where each piece of work gets a mark, the finished ones are dropped once in so many marks.
const POLL_EVERY: usize = 64;

/// Whose work a timeline follows, which decides how it is marked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// That of the stream with which it is [open](Timeline::open), by `cuEventRecord`.
    Stream,
    /// That of all streams, by `cuCtxRecordEvent`.
    Device,
    /// That of a stream which other code may destroy at any time, so that its handle cannot be kept.
    /// A stamp has finished once all the device's work has, or an event that a later call which passes
    /// the stream has [recorded](Timeline::mark_if_asked).
    UnnamedStream,
    /// All launches of a graph. No stamp finishes before the graph is destroyed.
    Graph,
}

/// The clock of one stream. On a lost device, each question about unfinished work is an error.
#[derive(Debug)]
pub struct Timeline {
    clock: AtomicU64,
    finished: AtomicU64,
    /// The last stamp from before the open captures began. Their graphs may name later frees.
    before_captures: AtomicU64,
    device: Device,
    scope: Scope,
    /// Whether `openings` is above zero. Each miss asks this of every stream.
    is_open: AtomicBool,
    state: Mutex<rank::Timeline, State>,
    /// How far other streams are ordered ahead of this one's next work.
    followed: Mutex<rank::Timeline, Vec<(Weak<Timeline>, u64)>>,
}

#[derive(Debug, Default)]
struct State {
    /// `None` once closed and marked: the last mark then covers all its work.
    stream: Option<Stream>,
    openings: usize,
    /// Oldest first. Each event follows the work behind all stamps up to its own.
    marks: VecDeque<(u64, Arc<Event>)>,
    /// For an unnamed stream: the same, for the end of the whole device's work.
    device_marks: VecDeque<(u64, FutureWait, Option<Event>)>,
    /// Set if it is closed and the last mark could not be recorded. Unless the stream could be kept
    /// for another try, only this wait for the whole device covers the work.
    unmarked: Option<FutureWait>,
}

/// Why a mark is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// The program has just named the stream, so [`Stream::mark`] is safe.
    Named,
    /// It has not, so only [`Stream::mark_in_passing`] is.
    InPassing,
    /// The same, and the mark may be replaced by a later one.
    Poll,
}

struct EndOfGraph(Arc<Timeline>);

impl Timeline {
    /// A timeline on which nothing has finished.
    pub fn new(device: &Device, scope: Scope) -> Arc<Self> {
        Arc::new(Self {
            clock: AtomicU64::new(FINISHED + 1),
            finished: AtomicU64::new(FINISHED),
            before_captures: AtomicU64::new(FINISHED),
            device: device.clone(),
            scope,
            is_open: AtomicBool::new(false),
            state: Mutex::default(),
            followed: Mutex::default(),
        })
    }

    /// The timeline of the graph that is being captured.
    pub fn of_graph(capture: &OpenCapture) -> Result<Arc<Self>> {
        let timeline = Self::new(capture.stream().device(), Scope::Graph);
        capture.attach(Arc::new(EndOfGraph(timeline.clone()))).map(|()| timeline)
    }

    /// The device that does the work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whose work it follows.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// The stream that it follows, while that is open and may be named.
    pub fn stream(&self) -> Option<Stream> {
        self.state.lock().stream.clone().filter(|_| self.scope == Scope::Stream)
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
    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// Lets it record events on `stream` until the matching [`close`](Self::close).
    pub fn open(&self, stream: &Stream) {
        let mut state = self.state.lock();
        state.openings += 1;
        self.is_open.store(true, Ordering::Release);
        state.stream.get_or_insert_with(|| stream.clone());
        state.unmarked = None;
    }

    /// After the last opening is closed, a stream that other code may destroy is never named again.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.openings -= 1;
        if state.openings == 0 {
            let is_marked = self.mark(&mut state, Occasion::Named) == Ok(true);
            state.unmarked = (!is_marked).then(|| self.device.next_wait());
            self.is_open.store(false, Ordering::Release);
            let can_retry = self.scope == Scope::Stream || self.device.has_device_events();
            let unneeded = state.stream.take_if(|it| is_marked || !can_retry || !it.may_be_kept());
            drop(state);
            drop(unneeded);
        }
    }

    /// Whether it has no opening.
    pub fn is_closed(&self) -> bool {
        !self.is_open.load(Ordering::Acquire)
    }

    /// Whether `stamp` has finished. If not, a later call will see when it has. Never waits.
    pub fn poll(&self, stamp: u64) -> Result<bool> {
        if self.finished() < stamp {
            self.mark_covering(stamp, Occasion::Poll)?;
        }
        Ok(self.finished() >= stamp)
    }

    /// As `poll`, for a caller that asks until the answer is yes. The simulator takes that for a wait, and
    /// so runs the work.
    pub fn poll_awaited(&self, stamp: u64) -> Result<bool> {
        if let Some((marked, event)) = self.mark_covering(stamp, Occasion::Poll)?
            && event.wait_timeout(Duration::ZERO)?
        {
            self.finish(marked);
        }
        Ok(self.finished() >= stamp)
    }

    /// Marks the work queued so far, for a caller that has just been given the stream.
    pub fn mark_now(&self) -> Result<()> {
        self.mark_covering(self.now(), Occasion::Named).map(drop)
    }

    pub(super) fn mark_in_passing(&self, stamp: u64) -> Result<()> {
        self.mark_covering(stamp, Occasion::InPassing).map(drop)
    }

    /// For a timeline that is never opened: gives the work queued on `stream` so far a stamp and a
    /// mark of its own, by `marker`. If that fails, later questions try again if the stream may be
    /// kept, and otherwise the next wait for the whole device finishes the stamp.
    pub(super) fn mark_end_of(&self, stream: &Stream, marker: fn(&Stream) -> Result<Mark>) -> u64 {
        let (_unneeded, mut state);
        state = self.state.lock();
        if state.unmarked.is_some() || (state.marks.len() + 1).is_multiple_of(POLL_EVERY) {
            // The next question reports a failure.
            let _ = self.drop_finished_marks(&mut state);
        }
        let stamp = self.advance();
        let is_marked = self.add_mark(&mut state, stamp, marker(stream).unwrap_or(Mark::Unknown));
        state.unmarked = (!is_marked).then(|| self.device.next_wait());
        if is_marked {
            _unneeded = state.stream.take();
        } else if stream.may_be_kept() {
            state.stream.get_or_insert_with(|| stream.clone());
        }
        stamp
    }

    /// Destroys the event that was recorded for exactly `stamp`, if a later one covers that too.
    pub fn forget_mark(&self, stamp: u64) {
        let marks = &mut self.state.lock().marks;
        if let Ok(index) = marks.binary_search_by_key(&stamp, |&(marked, _)| marked)
            && index + 1 < marks.len()
        {
            marks.remove(index);
        }
    }

    /// As [`wait`](Self::wait), but only by an event, and `None` if none can be had.
    pub fn wait_by_event(&self, stamp: u64, timeout: Duration) -> Result<Option<bool>> {
        if self.finished() >= stamp {
            return Ok(Some(true));
        }
        let Some((marked, event)) = self.mark_covering(stamp, Occasion::Named)? else {
            return Ok((self.finished() >= stamp).then_some(true));
        };
        let is_done = event.wait_timeout(timeout)?;
        if is_done {
            self.finish(marked);
        }
        Ok(Some(is_done))
    }

    /// For an unnamed stream, which is known to be alive because a call has just passed it: marks it
    /// for the stamps that have been asked about since the last such call.
    pub fn mark_if_asked(&self, stream: &Stream) -> Result<()> {
        let mut state = self.state.lock();
        let covered = state.marks.back().map_or(self.finished(), |&(marked, _)| marked);
        match state.device_marks.back() {
            Some(&(stamp, ..)) if stamp > covered => {
                self.add_mark(&mut state, stamp, stream.mark()?)
            }
            _ => false,
        };
        Ok(())
    }

    /// The same for a stream that gets no more work, so that the mark covers all later stamps too.
    /// False if a capture is in the way.
    pub fn mark_final(&self, stream: &Stream) -> Result<bool> {
        let mark = stream.mark()?;
        Ok(self.add_mark(&mut self.state.lock(), u64::MAX, mark))
    }

    /// Notes that a capture is about to begin, and records an event behind the work so far while that is
    /// still possible. Says whether that work has finished. After a failure it counts as unfinished.
    pub fn note_capture(&self) -> bool {
        let has_finished = self.poll(self.now()) == Ok(true);
        if !self.device.has_open_capture() {
            self.before_captures.store(self.advance(), Ordering::Release);
        }
        has_finished
    }

    /// Waits once for all the timelines of a device, without breaking a capture. What was freed
    /// during a capture that is still open stays unfinished.
    pub fn wait_for_all(timelines: &[Arc<Self>], device: &Device) -> Result<()> {
        let stamp_of = |it: &Arc<Self>| {
            let now = it.advance();
            if device.has_open_capture() { it.before_captures.load(Ordering::Acquire) } else { now }
        };
        let stamps: Vec<_> = timelines.iter().map(stamp_of).collect();
        device.wait_for_queued_work()?;
        timelines.iter().zip(stamps).for_each(|(it, stamp)| it.finish(stamp));
        Ok(())
    }

    /// Waits for all that a captured stream was given outside its capture, for each of that stream's `timelines`.
    /// Unlike `wait_for_all`, it lets what was freed during the capture finish too.
    ///
    /// The driver's only such wait covers the whole device, and has no bound. So it is not begun unless the
    /// work of those timelines and of the `others` finishes by `deadline`.
    pub fn wait_behind_capture(
        timelines: &[Arc<Self>],
        others: &[Arc<Self>],
        deadline: Deadline,
    ) -> Result<()> {
        let Some(first) = timelines.first() else { return Ok(()) };
        for timeline in timelines.iter().chain(others) {
            // A captured stream gets no new mark, and so its last one is from before the capture.
            timeline.poll(timeline.now())?;
            let last = timeline.state.lock().marks.back().cloned();
            if let Some((_, event)) = last
                && !event.wait_timeout(deadline.left())?
            {
                return Ok(());
            }
        }
        let stamps = Vec::from_iter(timelines.iter().map(|it| it.advance()));
        first.device.wait_for_queued_work()?;
        timelines.iter().zip(stamps).for_each(|(it, stamp)| it.finish(stamp));
        Ok(())
    }

    /// Waits for `stamp` for at most `timeout`, and says whether it has finished. Captured work does
    /// not run, and is not waited for. Where no event can be had, it waits for the whole device.
    pub fn wait(&self, stamp: u64, timeout: Duration) -> Result<bool> {
        if !self.wait_for_mark(stamp, timeout)? && !timeout.is_zero() && !self.is_capturing()? {
            self.wait_for_device(stamp, timeout)?;
        }
        self.poll(stamp)
    }

    /// Waits for the event that covers `stamp`, for at most `timeout`. False if none can be had.
    fn wait_for_mark(&self, stamp: u64, timeout: Duration) -> Result<bool> {
        let covering = self.mark_covering(stamp, Occasion::Poll)?;
        let is_covered = covering.is_some() || self.finished() >= stamp;
        // A stream under capture has only the marks from before that.
        let earlier = || self.state.lock().marks.back().filter(|_| !is_covered).cloned();
        if let Some((stamp, event)) = covering.or_else(earlier)
            && !timeout.is_zero()
            && event.wait_timeout(timeout)?
        {
            self.finish(stamp);
        }
        Ok(is_covered)
    }

    /// Makes `other` wait for `stamp` on the GPU. Returns the highest stamp now ordered before it,
    /// which is lower if no event could be recorded.
    pub fn order_before(&self, other: &Stream, stamp: u64) -> Result<u64> {
        match self.mark_covering(stamp, Occasion::Named)? {
            Some((stamp, event)) => other.wait_event(&event).map(|()| stamp),
            None => Ok(self.finished()),
        }
    }

    /// As `order_before` for `stream`, which is this timeline's, and remembers the wait.
    pub fn follow(&self, stream: &Stream, other: &Arc<Self>, stamp: u64) -> Result<u64> {
        let stamp = other.order_before(stream, stamp)?.max(self.followed(other));
        let mut followed = self.followed.lock();
        followed.retain(|(it, _)| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(other));
        followed.push((Arc::downgrade(other), stamp));
        Ok(stamp)
    }

    /// The highest stamp of `other` that has finished, or is ordered ahead of this stream's next work.
    pub fn followed(&self, other: &Timeline) -> u64 {
        if std::ptr::eq(self, other) {
            return self.now();
        }
        let followed = self.followed.lock();
        let known = followed.iter().find(|(timeline, _)| std::ptr::eq(timeline.as_ptr(), other));
        known.map_or(FINISHED, |&(_, stamp)| stamp).max(other.finished())
    }

    /// The earliest pending mark that covers `stamp`, recorded now if there is none.
    fn mark_covering(&self, stamp: u64, occasion: Occasion) -> Result<Option<(u64, Arc<Event>)>> {
        // A stream's drop may run the drop of its owner, and so comes after the lock's.
        let (_unneeded, mut state);
        state = self.state.lock();
        self.drop_finished_marks(&mut state)?;
        let is_wanted = self.finished() < stamp;
        if is_wanted && state.marks.back().is_none_or(|&(marked, _)| marked < stamp) {
            match self.scope {
                Scope::Graph => {}
                Scope::UnnamedStream => self.mark_device(&mut state, stamp)?,
                _ if state.unmarked.is_some() && state.stream.is_none() => {}
                _ if self.mark(&mut state, occasion)? => state.unmarked = None,
                _ => {}
            }
        }
        if state.openings == 0 && state.unmarked.is_none() {
            _unneeded = state.stream.take();
        }
        let index = state.marks.partition_point(|&(marked, _)| marked < stamp);
        Ok(state.marks.get(index).filter(|_| self.finished() < stamp).cloned())
    }

    fn drop_finished_marks(&self, state: &mut State) -> Result<()> {
        if state.unmarked.take_if(|wait| self.device.has_finished(*wait)).is_some() {
            self.finish(self.advance());
        }
        while let Some((marked, wait, event)) = state.device_marks.front()
            && (*marked <= self.finished()
                || self.device.has_finished(*wait)
                || event.as_ref().map_or(Ok(false), Event::is_done)?)
        {
            self.finish(*marked);
            state.device_marks.pop_front();
        }
        while let Some((marked, event)) = state.marks.front()
            && (*marked <= self.finished() || event.is_done()?)
        {
            self.finish(*marked);
            state.marks.pop_front();
        }
        Ok(())
    }

    /// Advances the clock, and leaves a mark for the stamps behind it unless they have finished.
    /// Says whether the stream allowed that.
    fn mark(&self, state: &mut State, occasion: Occasion) -> Result<bool> {
        let stamp = self.advance();
        let mark = match (&state.stream, state.marks.back_mut()) {
            (Some(_), _) if self.scope == Scope::Device => self.device.mark()?,
            (Some(stream), _) if occasion == Occasion::Named => stream.mark()?,
            (Some(stream), _) => stream.mark_in_passing()?,
            (None, None) => Mark::Finished,
            // A closed stream has had no work since its last mark.
            (None, Some((last, _))) => {
                *last = stamp;
                return Ok(true);
            }
        };
        let is_full = occasion != Occasion::InPassing && state.marks.len() >= MAX_POLL_MARKS;
        if is_full && matches!(mark, Mark::Pending(_)) {
            state.marks.pop_back();
        }
        Ok(self.add_mark(state, stamp, mark))
    }

    /// False if the mark is unknown.
    fn add_mark(&self, state: &mut State, stamp: u64, mark: Mark) -> bool {
        match mark {
            Mark::Pending(event) => state.marks.push_back((stamp, Arc::new(event))),
            Mark::Finished => {
                self.finish(stamp);
                state.marks.clear();
            }
            Mark::Unknown => return false,
        }
        true
    }

    /// The stream may be part of an open capture, so nothing is marked during one.
    fn mark_device(&self, state: &mut State, wanted: u64) -> Result<()> {
        let is_marked = state.device_marks.back().is_some_and(|&(marked, ..)| marked >= wanted);
        if is_marked || self.device.has_open_capture() {
            return Ok(());
        }
        let (stamp, wait) = (self.advance(), self.device.next_wait());
        match (self.device.mark()?, state.device_marks.back_mut()) {
            (Mark::Finished, _) => self.finish(stamp),
            (Mark::Pending(event), _) => state.device_marks.push_back((stamp, wait, Some(event))),
            (Mark::Unknown, Some((last, same, None))) if *same == wait => *last = stamp,
            (Mark::Unknown, _) => state.device_marks.push_back((stamp, wait, None)),
        }
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        self.state.lock().stream.as_ref().map_or(Ok(false), Stream::is_capturing)
    }

    fn wait_for_device(&self, wanted: u64, timeout: Duration) -> Result<()> {
        match self.scope {
            Scope::Graph => {}
            // This wait is allowed during a capture, and helps the stamps from before it.
            Scope::UnnamedStream if self.device.expects_hidden_captures() => {
                if self.state.lock().device_marks.back().is_some_and(|it| it.0 >= wanted) {
                    self.device.wait_for_queued_work()?;
                }
            }
            _ => {
                let stamp = self.advance();
                if self.device.synchronize_timeout(timeout)? {
                    self.finish(stamp);
                    // A clock that has moved means that the stream was opened again meanwhile.
                    self.state.lock().unmarked.take_if(|_| self.now() == stamp + 1);
                }
            }
        }
        Ok(())
    }

    /// Gives later frees a higher stamp, and returns the one that was current.
    pub fn advance(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::AcqRel)
    }

    fn finish(&self, stamp: u64) {
        self.finished.fetch_max(stamp, Ordering::AcqRel);
    }
}

impl Attachment for EndOfGraph {
    fn watches_launches(&self) -> bool {
        false
    }
}

impl Drop for EndOfGraph {
    fn drop(&mut self) {
        self.0.finish(u64::MAX);
    }
}
