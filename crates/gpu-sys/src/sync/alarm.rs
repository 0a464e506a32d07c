//! Waking the tasks that await the GPU, under any runtime.
//!
//! A callback from the driver would hold up its stream. So a thread polls, while anything is awaited.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use crate::lock::rank;
use crate::{ProcessMutex, unless_it_panics};

const INTERVAL: Duration = Duration::from_micros(50);

/// The alarms that have just been set, or `None` while no thread is polling.
static NEW: ProcessMutex<rank::Leaf, Option<Vec<Weak<Watch>>>> = ProcessMutex::new();

/// Wakes a task once a condition holds. A future keeps one, whose drop ends the watch.
#[derive(Default)]
pub struct Alarm(Option<Arc<Watch>>);

struct Watch {
    is_due: Box<dyn Fn() -> bool + Send + Sync>,
    waker: Waker,
}

impl Alarm {
    /// One that is not set.
    pub const UNSET: Self = Self(None);

    /// Sets it, in place of any earlier setting. `is_due` runs on another thread, and must not wait.
    pub fn set(&mut self, waker: &Waker, is_due: impl Fn() -> bool + Send + Sync + 'static) {
        let watch =
            self.0.insert(Arc::new(Watch { is_due: Box::new(is_due), waker: waker.clone() }));
        let mut new = NEW.lock();
        if new.is_none() {
            let thread = std::thread::Builder::new().name("vramp-alarms".into());
            *new = thread.spawn(poll_all).ok().map(|_| Vec::new());
        }
        if let Some(new) = &mut *new {
            return new.push(Arc::downgrade(watch));
        }
        // With no thread to be had, the task polls by itself.
        drop(new);
        (watch.is_due)();
        waker.wake_by_ref();
    }
}

fn poll_all() {
    let mut watched = Vec::new();
    loop {
        std::thread::sleep(INTERVAL);
        {
            let mut new = NEW.lock();
            watched.extend(new.iter_mut().flat_map(std::mem::take));
            if watched.is_empty() {
                *new = None;
                return;
            }
        }
        // One task's waker must not end the thread that serves the others.
        watched.retain(|watch| unless_it_panics(|| poll(watch)) == Some(true));
    }
}

/// Says whether to ask again.
fn poll(watch: &Weak<Watch>) -> bool {
    let Some(watch) = watch.upgrade() else { return false };
    let is_due = (watch.is_due)();
    if is_due {
        watch.waker.wake_by_ref();
    }
    !is_due
}

impl fmt::Debug for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Alarm").finish_non_exhaustive()
    }
}
