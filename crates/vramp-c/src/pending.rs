//! Freed blocks that a recorded stream may still use.
//!
//! Each gets its events at the free. The cache would record them only at its next miss, and over the
//! whole device, so a loop on a busy GPU would keep growing.

use std::time::{Duration, Instant};

use device_cache::Instance;
use gpu_sys::{Device, DeviceEnd, Event, Mark, Stream};

use crate::books::Block;
use crate::memory::Memory;
use crate::{Action, events, lock};

const POLL: Duration = Duration::from_micros(50);

/// Where other work on a block runs.
#[derive(Clone)]
pub(crate) enum User {
    Stream(Instance),
    /// Any stream of it: the one that was recorded may have been destroyed by the time of the free.
    Device(Device),
}

#[derive(Default)]
pub(crate) struct Pending(Vec<(Block, Vec<Wait>)>);

enum Wait {
    /// There is no event while the stream is being captured.
    Stream(Stream, Option<Event>),
    Device(DeviceEnd),
}

impl User {
    pub fn is(&self, stream: &Stream) -> bool {
        matches!(self, Self::Stream(it) if is_same(it.stream(), stream))
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Device(left), Self::Device(right)) => left == right,
            (_, Self::Stream(other)) => self.is(other.stream()),
            _ => false,
        }
    }
}

fn is_same(left: &Stream, right: &Stream) -> bool {
    left.id() == right.id() && left.device() == right.device()
}

/// The streams that need not be asked again in one pass over the blocks.
#[derive(Default)]
struct Asked {
    busy: Vec<Stream>,
    without_events: Vec<Stream>,
}

impl Wait {
    /// After a failure it is asked again later.
    fn is_over(&mut self, asked: &mut Asked) -> bool {
        let (stream, event) = match self {
            Self::Device(end) => return end.has_passed(),
            Self::Stream(stream, event) => (stream, event),
        };
        let known = if event.is_some() { &asked.busy } else { &asked.without_events };
        if known.iter().any(|it| is_same(it, stream)) {
            return false;
        }
        let is_over = match event {
            Some(event) => event.is_done() == Ok(true),
            None => match stream.mark_in_passing() {
                Ok(Mark::Finished) => true,
                Ok(Mark::Pending(mark)) => event.replace(mark).is_some(),
                _ => false,
            },
        };
        let known = if event.is_some() { &mut asked.busy } else { &mut asked.without_events };
        known.extend((!is_over).then(|| stream.clone()));
        is_over
    }
}

impl Pending {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().map(|(block, _)| block)
    }
}

impl Memory {
    #[cold]
    pub fn put_off(&self, mut block: Block) {
        let wait = |user: &User| match user {
            User::Stream(instance) => Wait::Stream(instance.stream().clone(), None),
            User::Device(device) => Wait::Device(device.present_end()),
        };
        let waits = block.users().iter().map(wait).collect();
        lock(&self.pending).0.push((block, waits));
        self.recycle_finished();
    }

    /// Says whether there were any. Never waits.
    pub fn recycle_finished(&self) -> bool {
        let mut asked = Asked::default();
        let is_over = |(_, waits): &mut (Block, Vec<Wait>)| {
            waits.retain_mut(|wait| !wait.is_over(&mut asked));
            waits.is_empty()
        };
        let finished: Vec<_> = lock(&self.pending).0.extract_if(.., is_over).collect();
        for (block, _) in &finished {
            self.books.with(|books| books.recycle(block));
            events::tell(|| block.event(Action::Recycled, self.ordinal));
        }
        !finished.is_empty()
    }

    pub fn has_pending(&self, chosen: impl Fn(&Block) -> bool) -> bool {
        lock(&self.pending).blocks().any(chosen)
    }

    /// Waits for the `chosen` blocks as long as a trim would, and says whether any was recycled.
    pub fn outlast_pending(&self, chosen: impl Fn(&Block) -> bool) -> bool {
        let (start, mut any) = (Instant::now(), self.recycle_finished());
        // Captured work does not finish, so it is not waited for.
        let has_events = |waits: &[Wait]| {
            !self.device().has_open_capture()
                || waits.iter().all(|wait| matches!(wait, Wait::Stream(_, Some(_))))
        };
        while start.elapsed() < self.cache.max_wait()
            && lock(&self.pending).0.iter().any(|(block, waits)| chosen(block) && has_events(waits))
        {
            std::thread::sleep(POLL);
            any |= self.recycle_finished();
        }
        any
    }
}
