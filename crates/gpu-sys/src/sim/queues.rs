//! Streams and events, and running the work queued on them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::thread::ThreadId;

use super::Progress;
use super::contents::{Contents, Pieces};
use super::graphs::Recording;
use super::handles::Handles;
use super::order::{Clock, Point};
use super::pinned::HostSpan;
use crate::backend::Latch;
use crate::lock::{Mutex, rank};
use crate::{StandInKernel, unless_it_panics};

pub(super) enum Work {
    Wait(Point),
    Hold(Arc<Latch>),
    /// Ends a launch, until which what its graph keeps must live.
    Keep {
        _graph: Arc<Recording>,
    },
    /// Drops the contents of memory that was freed in stream order.
    Forget(Pieces),
    Fill {
        dst: Pieces,
        word: u32,
    },
    Copy {
        dst: Pieces,
        src: Pieces,
    },
    Write {
        dst: Pieces,
        bytes: Arc<[u8]>,
    },
    Read {
        src: Pieces,
        bytes: Arc<Mutex<rank::Leaf, Vec<u8>>>,
    },
    Upload {
        dst: Pieces,
        src: HostSpan,
    },
    Download {
        dst: HostSpan,
        src: Pieces,
    },
    CountUnequal {
        src: Pieces,
        word: u32,
        counter: Pieces,
    },
    StandIn {
        kernel: StandInKernel,
        reads: Vec<Pieces>,
        writes: Vec<Pieces>,
    },
}

#[derive(Default)]
struct Queue {
    device: usize,
    /// Each piece with the tick at which it was queued.
    work: VecDeque<(u64, Work)>,
    finished: u64,
    /// What the end of the stream is ordered after, its own work included.
    clock: Clock,
    destroyed: bool,
}

/// The work that an event stands for.
pub(super) type Mark = Clock;

pub(super) struct Queues {
    pub contents: Contents,
    /// The streams whose stand-in kernels have gone wrong since the machine last looked.
    pub failed_kernels: Vec<u64>,
    /// By stream id. Device `n`'s default stream has id `n`. An absent stream has finished.
    queues: BTreeMap<u64, Queue>,
    /// The clocks of each device's streams, joined.
    device_ends: Vec<Clock>,
    busy: BTreeSet<u64>,
    /// The streams that are destroyed or have a point in their clock. `forget_finished` visits only these.
    to_tidy: BTreeSet<u64>,
    next_id: u64,
    streams: Handles<u64>,
    of_thread: HashMap<(usize, ThreadId), u64>,
    events: Handles<Option<Mark>>,
    /// What the host has seen finish.
    host: Clock,
    progress: Progress,
    random: fastrand::Rng,
    ticks: u64,
}

impl Queues {
    pub fn new(devices: usize, progress: Progress) -> Self {
        let default_stream = |device| (device as u64, Queue { device, ..Queue::default() });
        let seed = if let Progress::Seeded(seed) = progress { seed } else { 0 };
        Self {
            contents: Contents::default(),
            failed_kernels: Vec::new(),
            queues: (0..devices).map(default_stream).collect(),
            device_ends: vec![Clock::default(); devices],
            busy: BTreeSet::new(),
            to_tidy: BTreeSet::new(),
            next_id: devices as u64,
            streams: Handles::new(),
            of_thread: HashMap::new(),
            events: Handles::new(),
            host: Clock::default(),
            progress,
            random: fastrand::Rng::with_seed(seed),
            ticks: 0,
        }
    }

    pub fn live_handles(&self) -> (usize, usize) {
        (self.streams.live.len(), self.events.live.len())
    }

    pub fn create_stream(&mut self, device: usize) -> u64 {
        let stream = self.add_queue(device);
        self.streams.insert(stream)
    }

    /// The id of the calling thread's default stream.
    pub fn stream_of_thread(&mut self, device: usize) -> u64 {
        let key = (device, std::thread::current().id());
        let stream = self.of_thread.get(&key).copied().unwrap_or_else(|| self.add_queue(device));
        *self.of_thread.entry(key).or_insert(stream)
    }

    pub fn add_queue(&mut self, device: usize) -> u64 {
        self.queues.insert(self.next_id, Queue { device, ..Queue::default() });
        self.next_id += 1;
        self.next_id - 1
    }

    pub fn destroy_stream(&mut self, handle: u64) -> Option<()> {
        let stream = self.streams.remove(handle)?;
        self.retire(stream)
    }

    /// Lets the queue go once its work is known to have finished.
    pub fn retire(&mut self, stream: u64) -> Option<()> {
        self.queues.contains_key(&stream).then(|| self.queue_to_tidy(stream).destroyed = true)
    }

    /// The id and the device of a live stream.
    pub fn identify(&self, handle: u64) -> Option<(u64, usize)> {
        let stream = *self.streams.live.get(&handle)?;
        Some((stream, self.queues[&stream].device))
    }

    pub fn create_event(&mut self) -> u64 {
        self.events.insert(None)
    }

    pub fn destroy_event(&mut self, handle: u64) -> Option<()> {
        self.events.remove(handle).map(drop)
    }

    pub fn event(&mut self, handle: u64) -> Option<&mut Option<Mark>> {
        self.events.live.get_mut(&handle)
    }

    pub fn end_of(&self, stream: u64) -> Mark {
        self.queues[&stream].clock.clone()
    }

    /// The end of every stream of a device.
    pub fn end_of_device(&self, device: usize) -> Mark {
        self.device_ends[device].clone()
    }

    /// The point that the next piece of work on `stream` will reach.
    pub fn next_point(&self, stream: u64) -> Point {
        let queue = &self.queues[&stream];
        Point { stream, count: queue.finished + queue.work.len() as u64 + 1 }
    }

    pub fn host_has_seen(&self, point: Point) -> bool {
        self.host.covers(point)
    }

    /// Whether work queued on `stream` now would be ordered after `point`.
    pub fn is_ordered_after(&self, stream: u64, point: Point) -> bool {
        point.stream == stream
            || self.host.covers(point)
            || self.queues[&stream].clock.covers(point)
    }

    pub fn push(&mut self, stream: u64, work: Work) {
        let (point, ticks) = (self.next_point(stream), self.ticks);
        let queue = self.queue_to_tidy(stream);
        queue.clock.include(point);
        queue.work.push_back((ticks, work));
        self.device_end_of(stream).include(point);
        self.busy.insert(stream);
    }

    pub fn push_wait(&mut self, stream: u64, mark: &Mark) {
        self.queue_to_tidy(stream).clock.join(mark);
        self.device_end_of(stream).join(mark);
        for point in mark.points() {
            if !self.is_reached(point) {
                self.push(stream, Work::Wait(point));
            }
        }
    }

    /// Says whether `mark` is reached, and if so the host now knows it.
    pub fn observe(&mut self, mark: &Mark) -> bool {
        let reached = mark.points().all(|point| self.is_reached(point));
        if reached {
            self.host.join(mark);
        }
        reached
    }

    /// As `observe`, after running all that `mark` needs and no gate holds.
    pub fn force(&mut self, mark: &Mark) -> bool {
        mark.points().for_each(|point| self.run_to(point));
        self.observe(mark)
    }

    pub fn finish_stream(&mut self, stream: u64) {
        self.run_to(Point { stream, count: u64::MAX });
    }

    pub fn finish_all(&mut self) {
        self.busy.clone().into_iter().for_each(|stream| self.finish_stream(stream));
    }

    /// Drops destroyed streams that the host knows to be finished.
    ///
    /// What the host has seen is ordered before all later work, so the clocks let go of it too.
    /// Otherwise each would name every stream that ever was.
    pub fn forget_finished(&mut self) {
        self.device_ends.iter_mut().for_each(|end| end.forget_covered_by(&self.host));
        self.to_tidy.retain(|stream| {
            let Some(queue) = self.queues.get_mut(stream) else { return false };
            queue.clock.forget_covered_by(&self.host);
            let has_points = queue.clock.points().next().is_some();
            if queue.destroyed && !has_points {
                self.queues.remove(stream);
            }
            has_points
        });
    }

    pub fn tick(&mut self) {
        self.ticks += 1;
        self.make_progress();
    }

    /// Runs the work that is due by the machine's kind of progress.
    pub fn make_progress(&mut self) {
        match self.progress {
            Progress::Lag(lag) => while self.run_due(lag) {},
            Progress::Seeded(_) if self.random.bool() => {
                if let Some(&stream) = self.random.choice(&self.busy) {
                    for _ in 0..self.random.u8(1..4) {
                        self.step(stream);
                    }
                }
            }
            Progress::Seeded(_) | Progress::Manual => {}
        }
    }

    fn run_due(&mut self, lag: u64) -> bool {
        let (mut ran, mut from) = (false, 0);
        while let Some(&stream) = self.busy.range(from..).next() {
            let due = match self.queues[&stream].work.front() {
                Some((_, Work::Wait(_) | Work::Hold(_) | Work::Keep { .. })) => true,
                Some((queued, _)) => self.ticks - queued >= lag,
                None => false,
            };
            if due && self.step(stream) {
                ran = true;
            } else {
                from = stream + 1;
            }
        }
        ran
    }

    fn run_to(&mut self, goal: Point) {
        let mut goals = vec![goal];
        while let Some(&goal) = goals.last() {
            if self.is_reached(goal) || !self.busy.contains(&goal.stream) {
                goals.pop();
            } else if !self.step(goal.stream) {
                match self.queues[&goal.stream].work.front() {
                    Some((_, Work::Wait(point))) => goals.push(*point),
                    _ => return,
                }
            }
        }
    }

    fn is_reached(&self, point: Point) -> bool {
        self.queues.get(&point.stream).is_none_or(|queue| queue.finished >= point.count)
    }

    /// Runs a stream's next piece of work, unless there is none or it is blocked.
    fn step(&mut self, stream: u64) -> bool {
        let next = self.queues[&stream].work.front().map(|(_, work)| work);
        if matches!(next, Some(&Work::Wait(point)) if !self.is_reached(point)) {
            return false;
        }
        let contents = &mut self.contents;
        match next {
            None => return false,
            Some(Work::Hold(latch)) if !latch.is_open() => return false,
            Some(Work::Wait(_) | Work::Hold(_) | Work::Keep { .. }) => {}
            Some(Work::Forget(pieces)) => {
                pieces.iter().for_each(|piece| contents.forget(piece.clone()))
            }
            Some(Work::Fill { dst, word }) => contents.fill(dst, *word),
            Some(Work::Copy { dst, src }) => contents.copy(dst, src),
            Some(Work::Write { dst, bytes }) => contents.write(dst, bytes.clone()),
            Some(Work::Read { src, bytes }) => *bytes.lock() = contents.read(src),
            Some(Work::Upload { dst, src }) => contents.write(dst, src.read()),
            Some(Work::Download { dst, src }) => dst.write(&contents.read(src)),
            Some(Work::CountUnequal { src, word, counter }) => {
                let sum = contents.read(counter).try_into().map_or(0, u64::from_le_bytes);
                let sum = sum.wrapping_add(contents.count_unequal(src, *word));
                contents.write(counter, Arc::new(sum.to_le_bytes()));
            }
            Some(Work::StandIn { kernel, reads, writes }) => {
                let has_run = run_stand_in(kernel, contents, [reads, writes]).is_some();
                self.failed_kernels.extend((!has_run).then_some(stream));
            }
        }
        let queue = self.queue(stream);
        queue.work.pop_front();
        queue.finished += 1;
        if queue.work.is_empty() {
            self.busy.remove(&stream);
        }
        true
    }

    fn device_end_of(&mut self, stream: u64) -> &mut Clock {
        &mut self.device_ends[self.queues[&stream].device]
    }

    fn queue(&mut self, stream: u64) -> &mut Queue {
        self.queues.get_mut(&stream).expect("a stream with a handle or work has a queue")
    }

    /// For a change that `forget_finished` must see.
    fn queue_to_tidy(&mut self, stream: u64) -> &mut Queue {
        self.to_tidy.insert(stream);
        self.queue(stream)
    }
}

/// `None` if it has panicked or changed a length, and so has written nothing.
fn run_stand_in(
    kernel: &StandInKernel,
    contents: &mut Contents,
    operands: [&[Pieces]; 2],
) -> Option<()> {
    let [reads, mut writes] =
        operands.map(|all| Vec::from_iter(all.iter().map(|it| contents.read(it))));
    let lengths = Vec::from_iter(writes.iter().map(Vec::len));
    unless_it_panics(|| (kernel.body)(&reads, &mut writes))?;
    writes.iter().map(Vec::len).eq(lengths).then_some(())?;
    operands[1].iter().zip(writes).for_each(|(dst, bytes)| contents.write(dst, bytes.into()));
    Some(())
}
