//! A client's thread, which gives back what was lent.
//!
//! It reads only between requests, and outlives the handle until every buffer has been given back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use device_cache::Fence;
use gpu_sys::Device;

use crate::pacing::{Deadline, Waker, gpu_pause, has_ended, wait_for};
use crate::segment::Segment;
use crate::wire::{Channel, Message, Received};
use crate::{Error, Result, lock};

/// For this long after a request, the thread looks for work by the clock. Waking it for each answer
/// and each drop would cost more than the rest of a hand-off.
const BUSY_FOR: Duration = Duration::from_millis(5);

pub(super) struct Link {
    pub channel: Channel,
    pub device: Device,
    pub timeout: Duration,
    pub waker: Waker,
    /// Held by whoever reads the channel.
    pub reading: Mutex<()>,
    /// Held while what has left is neither in the state nor reported yet.
    letting_go: Mutex<()>,
    pub state: Mutex<State>,
}

pub(super) struct State {
    /// A pool's segments by their numbers. They stay mapped until it retires them.
    pub cached: HashMap<u64, Arc<Segment>>,
    /// What is to be let go, each with the message to send after that.
    pub leaving: Vec<Leaving>,
    /// Buffers that have not been dropped.
    pub loans: usize,
    pub last_event: Instant,
    /// Why the connection has ended.
    pub failure: Option<Error>,
    /// From the handle's drop on: how long to wait for an idle device, to close legacy memory.
    pub closing: Option<Deadline>,
}

pub(super) struct Leaving {
    pub after: Option<Fence>,
    pub segment: Option<Arc<Segment>>,
    pub then: Message,
}

impl Link {
    pub fn new(channel: Channel, device: &Device, timeout: Duration) -> Result<Self> {
        let (cached, leaving, loans, failure, closing) = Default::default();
        let state = State { cached, leaving, loans, last_event: Instant::now(), failure, closing };
        let (device, waker, state) = (device.clone(), Waker::new()?, Mutex::new(state));
        let (reading, letting_go) = Default::default();
        Ok(Self { channel, device, timeout, waker, reading, letting_go, state })
    }

    /// Deals with what is not the answer that a caller waits for. An error ends the connection.
    pub fn take_in(&self, received: Result<Received>) -> Result<()> {
        let mut state = lock(&self.state);
        let outcome = received.and_then(|(message, _)| match message {
            Message::Retire { segment: number } => {
                let (segment, then) =
                    (state.cached.remove(&number), Message::Unmapped { segment: number });
                state.leaving.push(Leaving { after: None, segment, then });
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
            let quiet = lock(&self.state).last_event.elapsed();
            let waker = (quiet >= BUSY_FOR).then(|| self.waker.arm());
            let has_read = self.read_between_requests();
            self.let_go();

            let state = lock(&self.state);
            let (is_connected, awaits_gpu) = (state.failure.is_none(), !state.leaving.is_empty());
            let is_unused = state.closing.is_some() && state.loans == 0;
            let has_cache = !state.cached.is_empty() && (state.closing.is_some() || !is_connected);
            drop(state);
            if is_unused && !awaits_gpu && !has_cache {
                self.channel.send(Message::Goodbye, None);
                let sent = Deadline::after(self.timeout).poll(|| {
                    // The service hears nobody who does not read.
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
        let Ok(_reading) = self.reading.try_lock() else { return false };
        let is_connected = lock(&self.state).failure.is_none();
        let messages =
            std::iter::from_fn(|| is_connected.then(|| self.channel.receive().transpose())?);
        let _ = messages.take(256).try_for_each(|received| self.take_in(received));
        true
    }

    /// Calls the driver outside the lock, which drops take.
    pub fn let_go(&self) {
        let _letting_go = lock(&self.letting_go);
        let (mut leaving, is_out_of_time) = {
            let mut state = lock(&self.state);
            let mut leaving = std::mem::take(&mut state.leaving);
            if state.closing.is_some() || state.failure.is_some() {
                let unmapped = |(number, segment)| Leaving {
                    after: None,
                    segment: Some(segment),
                    then: Message::Unmapped { segment: number },
                };
                leaving.extend(state.cached.drain().map(unmapped));
            }
            (leaving, state.closing.is_some_and(|deadline| deadline.left().is_err()))
        };
        leaving.retain_mut(|Leaving { after, segment, then }| {
            if after.as_ref().is_some_and(|fence| !has_ended(fence))
                || !Segment::try_let_go(segment, is_out_of_time)
            {
                return true;
            }
            self.channel.send(*then, None);
            false
        });
        lock(&self.state).leaving.append(&mut leaving);
    }
}
