//! Telling the user, once, why the program stands still.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const LONG: Duration = Duration::from_secs(5);

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// Runs `wait`, which may block in the driver, beside a thread that warns if it takes long.
pub fn warn_if_long<T>(device: usize, wait: impl FnOnce() -> T) -> T {
    if HAS_WARNED.load(Relaxed) {
        return wait();
    }
    std::thread::scope(|scope| {
        let (_ends_with_the_wait, receiver) = channel::<()>();
        let watch = move || {
            let is_long = receiver.recv_timeout(LONG) == Err(RecvTimeoutError::Timeout);
            if is_long && !HAS_WARNED.swap(true, Relaxed) {
                let _ = writeln!(
                    std::io::stderr(),
                    "vramp: has waited {LONG:?} for queued work on device {device}, which may still \
                     use memory that is needed. It goes on waiting. A collective with a slow rank \
                     is a common cause."
                );
            }
        };
        // Without the thread only the warning is lost.
        let _ = std::thread::Builder::new().name("vramp-wait".into()).spawn_scoped(scope, watch);
        wait()
    })
}
