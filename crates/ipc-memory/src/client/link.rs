//! A client's thread, which gives back what was lent.
//!
//! It reads only between requests, and outlives the handle until every buffer has been given back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_sys::Device;
use gpu_sys::lock::{Mutex, rank};
use gpu_sys::sync::Deadline;
use gpu_sys::sync::SyncPoint;

use crate::pacing::{Waker, gpu_pause, poll_until, wait_for};
use crate::segment::Segment;
use crate::wire::{Channel, Message, Received};
use crate::{Error, Result};

/// For this long after a request, the thread polls instead of sleeping. Waking it for each answer
/// and each drop would cost more than the rest of a hand-off.
const BUSY_FOR: Duration = Duration::from_millis(5);

pub(super) struct Link {
    pub channel: Channel,
    pub device: Device,
    pub timeout: Duration,
    pub waker: Waker,
    pub reading: Mutex<rank::ClientReader, ()>,
    /// Held while releases are out of `state` and not yet reported, so that a second caller waits for them.
    releasing: Mutex<rank::ClientRelease, ()>,
    pub state: Mutex<rank::ClientState, State>,
}

pub(super) struct State {
    /// A pool's segments by their numbers. They stay mapped until it retires them.
    pub cached: HashMap<u64, Arc<Segment>>,
    /// What is to be released, each with the message to send after that.
    pub pending: Vec<PendingRelease>,
    /// Buffers that have not been dropped.
    pub loans: usize,
    pub last_event: Instant,
    /// Why the connection has ended.
    pub failure: Option<Error>,
    /// From the handle's drop on: how long to wait for an idle device, to close legacy memory.
    pub closing: Option<Deadline>,
}

pub(super) struct PendingRelease {
    pub after: Vec<SyncPoint>,
    pub segment: Option<Arc<Segment>>,
    pub then: Message,
}

impl Link {
    pub fn new(channel: Channel, device: &Device, timeout: Duration) -> Result<Self> {
        let (cached, pending, loans, failure, closing) = Default::default();
        let state = State { cached, pending, loans, last_event: Instant::now(), failure, closing };
        let (device, waker, state) = (device.clone(), Waker::new()?, Mutex::new(state));
        let (reading, releasing) = Default::default();
        Ok(Self { channel, device, timeout, waker, reading, releasing, state })
    }

    /// Deals with what is not the answer that a caller waits for. An error ends the connection.
    pub fn handle_unrequested(&self, received: Result<Received>) -> Result<()> {
        let mut state = self.state.lock();
        let outcome = received.and_then(|(message, _)| match message {
            Message::Retire { segment: number } => {
                let (segment, then) =
                    (state.cached.remove(&number), Message::Unmapped { segment: number });
                state.pending.push(PendingRelease { after: Vec::new(), segment, then });
                Ok(())
            }
            // The answer to a request that has been cancelled.
            Message::Granted { .. } | Message::Refused { request: 1.., .. } => Ok(()),
            other => Err(other.out_of_place()),
        });
        self.waker.wake();
        outcome.map_err(|error| {
            self.channel.hang_up();
            state.failure.get_or_insert(error).clone()
        })
    }

    /// The result is that of the goodbye.
    pub fn run(&self) -> Result<()> {
        loop {
            let quiet = self.state.lock().last_event.elapsed();
            let waker = (quiet >= BUSY_FOR).then(|| self.waker.arm());
            let has_read = self.read_between_requests();
            self.release();

            let state = self.state.lock();
            let (is_connected, awaits_gpu) = (state.failure.is_none(), !state.pending.is_empty());
            let is_unused = state.closing.is_some() && state.loans == 0;
            let has_cache = !state.cached.is_empty() && (state.closing.is_some() || !is_connected);
            drop(state);
            if is_unused && !awaits_gpu && !has_cache {
                self.channel.send(Message::Goodbye, None);
                let sent = poll_until(Deadline::after(self.timeout), || {
                    // The service stops reading from a peer that leaves its answers unread.
                    while let Ok(Some(_)) = self.channel.receive() {}
                    Ok(self.channel.flush())
                });
                self.channel.hang_up();
                return sent;
            }
            let is_asleep = waker.is_some() && has_read;
            let timeout = (!is_asleep || awaits_gpu || has_cache).then(|| gpu_pause(quiet));
            let mut interests = Vec::from_iter(
                is_connected.then(|| self.channel.interests(is_asleep)).into_iter().flatten(),
            );
            interests.extend(waker);
            wait_for(&mut interests, timeout);
            if is_connected {
                self.channel.note(&interests);
            }
        }
    }

    /// Says whether no caller was reading.
    fn read_between_requests(&self) -> bool {
        let Some(_reading) = self.reading.try_lock() else { return false };
        let is_connected = self.state.lock().failure.is_none();
        let messages =
            std::iter::from_fn(|| is_connected.then(|| self.channel.receive().transpose())?);
        let _ = messages.take(256).try_for_each(|received| self.handle_unrequested(received));
        true
    }

    /// Releases what has finished, and tells the service. A buffer's drop locks `state`, so the driver
    /// is called outside that.
    pub fn release(&self) {
        let _releasing = self.releasing.lock();
        let (mut pending, is_out_of_time) = {
            let mut state = self.state.lock();
            let mut pending = std::mem::take(&mut state.pending);
            if state.closing.is_some() || state.failure.is_some() {
                let unmapped = |(number, segment)| PendingRelease {
                    after: Vec::new(),
                    segment: Some(segment),
                    then: Message::Unmapped { segment: number },
                };
                pending.extend(state.cached.drain().map(unmapped));
            }
            (pending, state.closing.is_some_and(|deadline| deadline.has_passed()))
        };
        pending.retain_mut(|PendingRelease { after, segment, then }| {
            if !after.iter().all(SyncPoint::is_over)
                || !Segment::try_release(segment, is_out_of_time)
            {
                return true;
            }
            self.channel.send(*then, None);
            false
        });
        self.state.lock().pending.append(&mut pending);
    }
}
