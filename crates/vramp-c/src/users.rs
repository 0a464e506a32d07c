//! The streams that have been recorded for a block, and how to tell that their work has ended.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use device_cache::Instance;
use gpu_sys::{Attachment, Device, Event, Mark, Result, Stream};

use crate::lock;

/// Where other work on a block runs.
#[derive(Clone)]
pub(crate) enum User {
    Registered(Instance),
    Unregistered(Arc<Sightings>),
    /// A graph whose capture nobody announced, so that its end cannot be seen.
    Graph(Weak<GraphToken>),
}

/// The end of the work that a user had been given at some moment.
pub(crate) enum End {
    Passed,
    Event(Event),
    /// Whichever is known first: the stream's next sighting, or the end of the whole device's work.
    Unregistered(SightingMark, Device, gpu_sys::sync::SyncPoint),
    Graph(Weak<GraphToken>),
}

/// The calls in which an unregistered stream is passed to the library.
///
/// By the time of a free it may have been destroyed, so no event can be recorded on it then. But it
/// is alive in each later call that passes it, and an event recorded there covers the free too.
pub(crate) struct Sightings {
    device: Device,
    next: Mutex<SightingMark>,
}

/// Is set at a sighting, to `None` if the stream is idle then.
type SightingMark = Arc<OnceLock<Option<Event>>>;

/// Lives until a graph has been destroyed and its last launch has finished.
pub(crate) struct GraphToken;

impl Attachment for GraphToken {}

impl User {
    /// The user's present end. `None` if a capture is in the way: ask again later.
    pub fn end(&self) -> Result<Option<End>> {
        Ok(match self {
            Self::Registered(instance) => match instance.stream().mark_in_passing()? {
                Mark::Finished => Some(End::Passed),
                Mark::Pending(event) => Some(End::Event(event)),
                _ => None,
            },
            Self::Unregistered(it) if it.device.has_open_capture() => None,
            Self::Unregistered(it) => Some(it.end()),
            Self::Graph(token) => Some(End::Graph(token.clone())),
        })
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Registered(left), Self::Registered(right)) => {
                let (left, right) = (left.stream(), right.stream());
                left.id() == right.id() && left.device() == right.device()
            }
            (Self::Unregistered(left), Self::Unregistered(right)) => Arc::ptr_eq(left, right),
            (Self::Graph(left), Self::Graph(right)) => left.ptr_eq(right),
            _ => false,
        }
    }
}

impl End {
    /// Never waits.
    pub fn has_passed(&self) -> Result<bool> {
        match self {
            Self::Passed => Ok(true),
            Self::Event(event) => event.is_done(),
            Self::Unregistered(_, _, end) if end.is_over() => Ok(true),
            Self::Unregistered(sighting, ..) => match sighting.get() {
                Some(Some(event)) => event.is_done(),
                mark => Ok(mark.is_some()),
            },
            Self::Graph(token) => Ok(token.strong_count() == 0),
        }
    }

    /// Whether it will be seen to pass by asking again and again.
    pub fn has_event(&self) -> bool {
        match self {
            Self::Passed | Self::Event(_) => true,
            Self::Unregistered(sighting, ..) => sighting.get().is_some(),
            Self::Graph(_) => false,
        }
    }

    /// The device to wait for, if nothing else will show that it has passed.
    pub fn unseen_on(&self) -> Option<&Device> {
        match self {
            Self::Unregistered(_, device, _) if !self.has_event() => Some(device),
            _ => None,
        }
    }
}

impl Sightings {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), next: Mutex::default() })
    }

    /// Marks the stream for the blocks that were freed since its last sighting, if there are any.
    pub fn see(&self, stream: &Stream) -> Result<()> {
        let mut next = lock(&self.next);
        if Arc::strong_count(&next) > 1 {
            mark(&next, stream)?;
        }
        if next.get().is_some() {
            *next = SightingMark::default();
        }
        Ok(())
    }

    /// Marks a stream that gets no more work, which also covers the blocks that are freed later.
    /// `None` if a capture is in the way.
    pub fn see_for_the_last_time(&self, stream: &Stream) -> Result<Option<End>> {
        let next = lock(&self.next).clone();
        mark(&next, stream)?;
        Ok(next.get().is_some().then(|| self.end()))
    }

    fn end(&self) -> End {
        End::Unregistered(
            lock(&self.next).clone(),
            self.device.clone(),
            gpu_sys::sync::SyncPoint::end_of_device(&self.device),
        )
    }
}

fn mark(sighting: &SightingMark, stream: &Stream) -> Result<()> {
    if sighting.get().is_none() {
        match stream.mark()? {
            Mark::Finished => drop(sighting.set(None)),
            Mark::Pending(event) => drop(sighting.set(Some(event))),
            _ => {}
        }
    }
    Ok(())
}
