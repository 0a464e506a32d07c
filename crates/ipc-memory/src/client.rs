//! The asking side of a socket, with the thread that gives back what it was lent.
//!
//! A caller reads its own answers. The thread reads only between requests, and outlives the handle
//! until every buffer has been given back.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use device_cache::{Buffer, Fence, Instance};
use gpu_sys::{Device, DevicePtr};

use crate::error::check_not_forked;
use crate::pacing::{Deadline, Waker, gpu_pause, has_ended, spawn, wait_for};
use crate::segment::{Export, Segment};
use crate::wire::{self, Channel, Message, Received, Role};
use crate::{Config, Error, ErrorKind, Result, lock};

/// For this long after a request, the thread looks for work by the clock. Waking it for each answer
/// and each drop would cost more than the rest of a hand-off.
const BUSY_FOR: Duration = Duration::from_millis(5);

pub(crate) struct Client {
    link: Arc<Link>,
    thread: Option<JoinHandle<Result<()>>>,
    requests: u64,
    /// What the service said of itself.
    pub service_id: u64,
    pub service_device: [u8; 16],
}

struct Link {
    channel: Channel,
    device: Device,
    timeout: Duration,
    waker: Waker,
    /// Held by whoever reads the channel.
    reading: Mutex<()>,
    state: Mutex<State>,
}

struct State {
    /// A pool's segments by their numbers. They stay mapped until it retires them.
    cached: HashMap<u64, Arc<Segment>>,
    /// What is to be let go, each with the message to send after that.
    leaving: Vec<Leaving>,
    /// Buffers that have not been dropped.
    loans: usize,
    last_event: Instant,
    /// Why the connection has ended.
    failure: Option<Error>,
    /// From the handle's drop on: how long to wait for an idle device, to close legacy memory.
    closing: Option<Deadline>,
}

struct Leaving {
    after: Option<Fence>,
    segment: Option<Arc<Segment>>,
    then: Message,
}

/// A request that the service may have granted. Unless it is [used](Self::lend), the drop cancels it.
pub(crate) struct Grant<'a> {
    link: &'a Arc<Link>,
    request: Option<u64>,
}

/// Connects to a service, and returns its id and the UUID of its device.
pub(crate) fn greet(
    path: &Path,
    device: &Device,
    config: &Config,
    role: Role,
) -> Result<(Channel, u64, [u8; 16])> {
    check_not_forked(device)?;
    let channel = wire::connect(path, config)?;
    channel.send(Message::Hello { role, id: 0, device: device.uuid() }, None);
    match channel.receive_by(Deadline::after(config.timeout))?.0 {
        Message::Hello { role: theirs, id, device } if theirs == role => Ok((channel, id, device)),
        Message::Hello { .. } => Err(ErrorKind::WrongService.into()),
        other => Err(other.out_of_place()),
    }
}

impl Client {
    pub fn connect(path: &Path, device: &Device, config: &Config, role: Role) -> Result<Self> {
        let (channel, service_id, service_device) = greet(path, device, config, role)?;
        let (cached, leaving, failure, closing) = Default::default();
        let state = Mutex::new(State {
            cached,
            leaving,
            loans: 0,
            last_event: Instant::now(),
            failure,
            closing,
        });
        let (device, waker, timeout) = (device.clone(), Waker::new()?, config.timeout);
        let link =
            Arc::new(Link { channel, device, timeout, waker, reading: Mutex::default(), state });
        let theirs = link.clone();
        let thread = Some(spawn("vramp-return", move || theirs.run())?);
        Ok(Self { link, thread, requests: 0, service_id, service_device })
    }

    pub fn device(&self) -> &Device {
        &self.link.device
    }

    pub fn service_process(&self) -> i32 {
        self.link.channel.pid
    }

    /// An error if the connection has ended.
    pub fn check(&self) -> Result<()> {
        check_not_forked(self.device())?;
        lock(&self.link.state).failure.clone().map_or(Ok(()), Err)
    }

    pub fn cached(&self, segment: u64) -> Option<Arc<Segment>> {
        lock(&self.link.state).cached.get(&segment).cloned()
    }

    /// As a drop, and waits for the thread's goodbye.
    pub fn close(mut self) -> Result<()> {
        check_not_forked(self.device())?;
        let (thread, deadline) = (self.thread.take(), Deadline::after(self.link.timeout));
        drop(self);
        deadline.poll(|| Ok(thread.as_ref().is_none_or(JoinHandle::is_finished)))?;
        thread.and_then(|thread| thread.join().ok()).unwrap_or(Ok(()))
    }

    pub fn hang_up(&self) {
        self.link.channel.hang_up();
    }

    /// Sends the request with its number, and waits for the length and the export of a segment.
    pub fn request(
        &mut self,
        request: impl FnOnce(u64) -> Message,
    ) -> Result<(Grant<'_>, u64, Export)> {
        self.check()?;
        self.requests += 1;
        let (link, number) = (&self.link, self.requests);
        let (_reading, deadline) = (lock(&link.reading), Deadline::after(link.timeout));
        lock(&link.state).last_event = Instant::now();
        link.channel.send(request(number), None);
        let mut grant = Grant { link, request: Some(number) };
        loop {
            match link.channel.receive_by(deadline) {
                Ok((Message::Granted { request, segment_len, legacy }, descriptor))
                    if request == number =>
                {
                    return Ok((grant, segment_len, (legacy, descriptor)));
                }
                Ok((Message::Refused { request, reason }, _)) if request == number => {
                    grant.request = None;
                    return Err(reason.into());
                }
                Err(error) if error.kind() == &ErrorKind::Timeout => return Err(error),
                unasked => link.take_in(unasked)?,
            }
        }
    }
}

impl Grant<'_> {
    /// Keeps a pool's segment mapped for later tickets. That pool will say when to let go.
    pub fn cache(&self, number: u64, segment: &Arc<Segment>) {
        lock(&self.link.state).cached.entry(number).or_insert_with(|| segment.clone());
    }

    /// A buffer that is released to the service once it is dropped and its work has ended.
    ///
    /// # Safety
    /// As for [`Instance::wrap`], until that release.
    pub unsafe fn lend(
        mut self,
        instance: &Instance,
        segment: Arc<Segment>,
        (ptr, len): (DevicePtr, usize),
    ) -> Result<Buffer> {
        let (link, then) =
            (self.link.clone(), Message::Released { request: self.request.unwrap_or_default() });
        let give_back = move |fence| {
            let mut state = lock(&link.state);
            (state.loans, state.last_event) = (state.loans - 1, Instant::now());
            state.leaving.push(Leaving { after: Some(fence), segment: Some(segment), then });
            drop(state);
            link.waker.wake();
        };
        // SAFETY: passed on to the caller.
        let buffer = unsafe { instance.wrap(ptr, len, give_back) }?;
        lock(&self.link.state).loans += 1;
        self.request = None;
        Ok(buffer)
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        if let Some(request) = self.request {
            self.link.channel.send(Message::Cancelled { request }, None);
            self.link.waker.wake();
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.device().origin().is_forked() {
            return std::mem::forget(self.thread.take());
        }
        lock(&self.link.state).closing = Some(Deadline::after(self.link.timeout));
        self.link.waker.wake();
    }
}

impl Link {
    /// Deals with what is not the answer that a caller waits for. An error ends the connection.
    fn take_in(&self, received: Result<Received>) -> Result<()> {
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
    fn run(&self) -> Result<()> {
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
                let sent = Deadline::after(self.timeout).poll(|| Ok(self.channel.flush()));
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
    fn let_go(&self) {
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
