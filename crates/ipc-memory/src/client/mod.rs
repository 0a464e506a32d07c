//! The asking side of a socket. A caller reads its own answers.

mod link;

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use device_cache::{Buffer, Instance};
use gpu_sys::sync::Deadline;
use gpu_sys::{Device, DevicePtr};

use crate::error::check_not_forked;
use crate::internals::INTERNALS;
use crate::pacing::{poll_until, spawn};
use crate::segment::{Export, Segment};
use crate::wire::{self, Channel, Message, Role};
use crate::{Config, ErrorKind, Result};
use link::{Link, PendingRelease};

/// How often requests look for buffers that dropped graphs kept. A look can cost as much as a hand-off.
const POLL_EVERY: Duration = Duration::from_millis(100);

pub(crate) struct Client {
    link: Arc<Link>,
    thread: Option<JoinHandle<Result<()>>>,
    requests: u64,
    last_poll: Instant,
    /// What the service said of itself.
    pub service_id: u64,
    pub service_device: [u8; 16],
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
    let (id, uuid) = channel.await_greeting(role, Deadline::after(config.timeout))?;
    Ok((channel, id, uuid))
}

impl Client {
    pub fn connect(path: &Path, device: &Device, config: &Config, role: Role) -> Result<Self> {
        let (channel, service_id, service_device) = greet(path, device, config, role)?;
        let link = Arc::new(Link::new(channel, device, config.timeout)?);
        let theirs = link.clone();
        let thread = Some(spawn("vramp-return", move || theirs.run())?);
        Ok(Self {
            link,
            thread,
            requests: 0,
            last_poll: Instant::now(),
            service_id,
            service_device,
        })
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
        self.link.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub fn cached(&self, segment: u64) -> Option<Arc<Segment>> {
        self.link.state.lock().cached.get(&segment).cloned()
    }

    /// As a drop, and waits for the thread's goodbye.
    pub fn close(mut self) -> Result<()> {
        check_not_forked(self.device())?;
        let (thread, deadline) = (self.thread.take(), Deadline::after(self.link.timeout));
        let device = self.device().clone();
        drop(self);
        poll_until(deadline, || {
            // A graph that was dropped in flight may keep buffers.
            device.poll_deferred();
            Ok(thread.as_ref().is_none_or(JoinHandle::is_finished))
        })?;
        thread.and_then(|thread| thread.join().ok()).unwrap_or(Ok(()))
    }

    /// Releases now what the thread would release next.
    pub fn release_finished(&self) {
        self.device().poll_deferred();
        self.link.release();
        // The thread may have found the list empty meanwhile, and gone to sleep.
        self.link.waker.wake();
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
        if self.last_poll.elapsed() >= POLL_EVERY {
            self.device().poll_deferred();
            self.last_poll = Instant::now();
        }
        self.requests += 1;
        let (link, number) = (&self.link, self.requests);
        let (_reading, deadline) = (link.reading.lock(), Deadline::after(link.timeout));
        link.state.lock().last_event = Instant::now();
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
                unasked => link.handle_unrequested(unasked)?,
            }
        }
    }
}

impl Grant<'_> {
    /// Keeps a pool's segment mapped for later tickets. That pool will say when to let go.
    pub fn cache(&self, number: u64, segment: &Arc<Segment>) {
        self.link.state.lock().cached.entry(number).or_insert_with(|| segment.clone());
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
        let give_back = move |fence: device_cache::Fence| {
            let mut state = link.state.lock();
            (state.loans, state.last_event) = (state.loans - 1, Instant::now());
            state.pending.push(PendingRelease {
                after: INTERNALS.points(fence),
                segment: Some(segment),
                then,
            });
            drop(state);
            link.waker.wake();
        };
        // SAFETY: passed on to the caller.
        let buffer = unsafe { instance.wrap(ptr, len, give_back) }?;
        self.link.state.lock().loans += 1;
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
        // Half, so that `close` is still waiting when the thread gives up on an idle device.
        self.link.state.lock().closing = Some(Deadline::after(self.link.timeout / 2));
        self.link.waker.wake();
    }
}
