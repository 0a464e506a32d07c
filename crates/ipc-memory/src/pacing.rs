//! Waiting: for a while, for a socket, for the GPU, and for another thread.

use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpu_sys::sync::Deadline;
use gpu_sys::sync::SyncPoint;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use crate::error::failed_to;
use crate::{ErrorKind, Result};

/// How long a thread that expects a message keeps looking before it sleeps. Being woken takes
/// several times as long as a whole hand-off.
pub(crate) const SPIN: Duration = Duration::from_micros(100);

/// The time that is left, or `Timeout`.
pub(crate) fn time_left(deadline: Deadline) -> Result<Duration> {
    Some(deadline.left()).filter(|left| !left.is_zero()).ok_or_else(|| ErrorKind::Timeout.into())
}

/// Polls until `is_done`, or fails with `Timeout`. The driver has no bounded wait of its own.
pub(crate) fn poll_until(
    deadline: Deadline,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        let left = time_left(deadline)?;
        match start.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep(gpu_pause(waited).min(left)),
        }
    }
    Ok(())
}

/// How long to sleep before asking again about GPU work that has been `waited` for.
pub(crate) fn gpu_pause(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_micros(50), Duration::from_millis(2))
}

/// Waits until one of the descriptors is ready, or for at most `timeout`. It may return early.
///
/// Says whether the kernel answered. If not, any of them may be ready.
pub(crate) fn wait_for(interests: &mut [PollFd<'_>], timeout: Option<Duration>) -> bool {
    const PAUSE: Duration = Duration::from_millis(1);
    let limit = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let outcome = rustix::event::poll(interests, limit.as_ref());
    if outcome.is_err_and(|error| error != rustix::io::Errno::INTR) {
        std::thread::sleep(timeout.map_or(PAUSE, |it| it.min(PAUSE)));
    }
    outcome.is_ok()
}

/// Ends a thread's sleep. It costs a system call only once for each time that it is armed.
pub(crate) struct Waker {
    event: OwnedFd,
    is_armed: AtomicBool,
}

impl Waker {
    pub fn new() -> Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            event: event.map_err(failed_to("open an event"))?,
            is_armed: AtomicBool::new(false),
        })
    }

    pub fn wake(&self) {
        if self.is_armed.swap(false, SeqCst) {
            let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
        }
    }

    /// The thread calls this before its last look for work, and then waits for the result.
    pub fn arm(&self) -> PollFd<'_> {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.is_armed.store(true, SeqCst);
        PollFd::new(&self.event, PollFlags::IN)
    }
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.into()).spawn(body).map_err(failed_to("start a thread"))
}

/// Drops `memory` once `work` is over. A thread waits for that, since the program may never call again.
pub(crate) fn drop_when(memory: impl Send + 'static, work: Vec<SyncPoint>) {
    let has_ended = move || work.iter().all(SyncPoint::is_over);
    if has_ended() {
        return;
    }
    // If no thread starts, the memory is lost rather than unmapped under the work.
    let memory = ManuallyDrop::new(memory);
    let wait = move || {
        let start = Instant::now();
        while !has_ended() {
            std::thread::sleep(gpu_pause(start.elapsed()));
        }
        drop(ManuallyDrop::into_inner(memory));
    };
    if let Err(error) = spawn("vramp-unmap", wait) {
        tracing::warn!(%error, "shared memory stays mapped");
    }
}
