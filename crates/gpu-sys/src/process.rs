//! When the driver must not be called: once the process is exiting, and in a forked child.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

/// A call that waits for a stuck GPU must not keep the process from ending.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The forks so far, in units of `FORK`, plus the open captures and each `Disturbance`. A cache hit
/// tests them all at once.
static DISTURBANCES: AtomicU64 = AtomicU64::new(0);
const FORK: u64 = 1 << 32;
static EXITING: AtomicBool = AtomicBool::new(false);
static CALLS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made. A forked child inherits memory and locked locks, but
/// no GPU context and no other thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    /// The calling process, whose forks are counted from now on.
    pub(crate) fn here() -> Self {
        // Not a `Once`, which a fork could leave running for ever. A second hook does no harm.
        static HAS_HOOK: AtomicBool = AtomicBool::new(false);
        if !HAS_HOOK.load(SeqCst) {
            // SAFETY: the handler only uses atomics and `close`, and never unwinds.
            unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
            HAS_HOOK.store(true, SeqCst);
        }
        Self(forks())
    }

    /// The same for a driver, whose calls also end at exit. A later exit hook runs earlier, so CUDA
    /// calls this after `cuInit`.
    pub(crate) fn of_new_driver(driver_has_exit_hooks: bool) -> Self {
        static HAS_HOOK: AtomicBool = AtomicBool::new(false);
        if !HAS_HOOK.swap(true, SeqCst) || driver_has_exit_hooks {
            // SAFETY: the handler only uses atomics and sleeps, and never unwinds.
            unsafe { libc::atexit(at_exit) };
        }
        Self::here()
    }

    /// Whether this is a forked child of that process. It costs one load.
    #[inline(always)]
    pub fn is_forked(self) -> bool {
        forks() != self.0
    }

    /// Whether this is that process, no capture is open on any device, and no scope asks to see
    /// every allocation. It costs one load.
    #[inline(always)]
    pub fn is_undisturbed(self) -> bool {
        DISTURBANCES.load(Relaxed) == self.0
    }

    /// Whether the driver may still be called: neither after a fork, nor after the exit hook.
    #[inline]
    pub fn is_usable(self) -> bool {
        !self.is_forked() && !EXITING.load(SeqCst)
    }

    #[inline]
    pub(crate) fn check_not_forked(self) -> Result<()> {
        if self.is_forked() { Err(forked()) } else { Ok(()) }
    }

    /// Lets one driver call begin. The exit hook waits for it to end.
    #[inline]
    pub(crate) fn admit(self) -> Result<Admission> {
        self.check_not_forked()?;
        CALLS_UNDER_WAY.fetch_add(1, SeqCst);
        let admission = Admission(());
        check_not_exiting().map(|()| admission)
    }
}

/// While it lives, no [`Origin`] is undisturbed, so every allocation takes a cache's general path.
#[derive(Debug)]
pub struct Disturbance(Origin);

impl Disturbance {
    /// Begins one.
    pub fn begin() -> Self {
        let origin = Origin::here();
        DISTURBANCES.fetch_add(1, SeqCst);
        Self(origin)
    }
}

impl Drop for Disturbance {
    fn drop(&mut self) {
        // A forked child has begun its count anew.
        if !self.0.is_forked() {
            DISTURBANCES.fetch_sub(1, SeqCst);
        }
    }
}

#[cold]
pub(crate) fn forked() -> Error {
    Error::new(
        ErrorKind::Forked,
        "this process is a forked child, which cannot use its parent's GPU",
    )
}

#[inline(always)]
fn forks() -> u64 {
    DISTURBANCES.load(Relaxed) / FORK * FORK
}

pub(crate) fn count_capture() {
    DISTURBANCES.fetch_add(1, SeqCst);
}

pub(crate) fn uncount_capture() {
    DISTURBANCES.fetch_sub(1, SeqCst);
}

#[inline]
pub(crate) fn check_not_exiting() -> Result<()> {
    match EXITING.load(SeqCst) {
        true => Err(Error::new(ErrorKind::Exiting, "the process is exiting")),
        false => Ok(()),
    }
}

pub(crate) struct Admission(());

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        CALLS_UNDER_WAY.fetch_sub(1, SeqCst);
    }
}

extern "C" fn after_fork_in_child() {
    crate::kept_descriptor::close_all();
    DISTURBANCES.store(forks() + FORK, Relaxed);
    CALLS_UNDER_WAY.store(0, Relaxed);
}

extern "C" fn at_exit() {
    if EXITING.swap(true, SeqCst) {
        return;
    }
    let start = Instant::now();
    while CALLS_UNDER_WAY.load(SeqCst) > 0 && start.elapsed() < EXIT_PATIENCE {
        std::thread::sleep(Duration::from_micros(100));
    }
}
