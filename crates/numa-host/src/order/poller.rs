//! Waking the tasks that await copies.
//!
//! A callback from the driver would hold up its stream. So a thread polls, while anything is awaited.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use gpu_sys::lock::{Mutex, rank};

use super::completion::Awaited;

const INTERVAL: Duration = Duration::from_micros(50);

/// The newly awaited completions, or `None` while no thread is polling.
#[derive(Default)]
pub(crate) struct Poller(Mutex<rank::Leaf, Option<Vec<Weak<Awaited>>>>);

impl Poller {
    pub(super) fn watch(self: &Arc<Self>, awaited: &Arc<Awaited>) {
        let mut list = self.0.lock();
        if list.is_none() {
            let (poller, thread) =
                (self.clone(), std::thread::Builder::new().name("numa-host".into()));
            *list = thread.spawn(move || poller.run()).ok().map(|_| Vec::new());
        }
        if let Some(list) = &mut *list {
            return list.push(Arc::downgrade(awaited));
        }
        // With no thread to be had, the task polls by itself.
        drop(list);
        wake(awaited);
    }

    fn run(&self) {
        let mut watched = Vec::new();
        loop {
            std::thread::sleep(INTERVAL);
            {
                let mut list = self.0.lock();
                watched.extend(list.iter_mut().flat_map(std::mem::take));
                if watched.is_empty() {
                    *list = None;
                    return;
                }
            }
            watched.retain(|awaited| {
                let Some(awaited) = awaited.upgrade() else { return false };
                let goes_on = awaited.is_done() == Ok(false);
                if !goes_on {
                    wake(&awaited);
                }
                goes_on
            });
        }
    }
}

fn wake(awaited: &Awaited) {
    let waker = awaited.waker.lock().take();
    // One task's waker must not end the thread that serves the others.
    let _ = catch_unwind(AssertUnwindSafe(|| waker.map(std::task::Waker::wake)));
}
