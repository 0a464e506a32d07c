//! The errors of all crates as one, and which of them a healthy machine may give.

pub type Result<T = ()> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    pub message: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A limit, or another thread's capture.
    Ordinary,
    /// Right with hidden waits, whose events a capture or an old driver rules out.
    Unordered,
    /// Right only after a driver call was made to fail.
    Fault,
    Bug,
}

fn of_driver(error: &gpu_sys::Error) -> Cause {
    use gpu_sys::ErrorKind::{CaptureOpen, OutOfMemory};
    if matches!(error.kind(), CaptureOpen | OutOfMemory) { Cause::Ordinary } else { Cause::Fault }
}

fn of_cache(error: &device_cache::Error) -> Cause {
    use device_cache::ErrorKind::{Capture, Driver, OutOfMemory, Unordered};
    match error.kind() {
        OutOfMemory(_) => Cause::Ordinary,
        Driver(error) => of_driver(error),
        Unordered | Capture(device_cache::CaptureError::Unordered) => Cause::Unordered,
        Capture(_) => Cause::Fault,
        _ => Cause::Bug,
    }
}

fn of_pinned(error: &numa_host::Error) -> Cause {
    use numa_host::ErrorKind::{Driver, LimitReached, LockedMemoryLimit, PinningFailed};
    match error.kind() {
        LimitReached { .. } => Cause::Ordinary,
        Driver(error) => of_driver(error),
        LockedMemoryLimit { .. } | PinningFailed { .. } => Cause::Fault,
        _ => Cause::Bug,
    }
}

fn of_sharing(error: &ipc_memory::Error) -> Cause {
    use ipc_memory::ErrorKind::{Cache, OutOfMemory, PeerFailed, PeerGone, Timeout};
    match error.kind() {
        // The timeouts are so short that a service may hang up on a thread that is slow to greet it.
        OutOfMemory | Timeout | PeerGone => Cause::Ordinary,
        Cache(error) => of_cache(error),
        PeerFailed => Cause::Fault,
        _ => Cause::Bug,
    }
}

fn of_sleep(error: &gpu_sleep::Error) -> Cause {
    use gpu_sleep::Error::{Cache, Capturing, Host, OutOfMemory};
    match error {
        OutOfMemory { .. } | Capturing => Cause::Ordinary,
        Cache(error) => of_cache(error),
        Host(error) => of_pinned(error),
        _ => Cause::Bug,
    }
}

macro_rules! convert {
    ($($error:ty: $cause:ident),*) => {$(
        impl From<$error> for Refusal {
            fn from(error: $error) -> Self {
                Self { message: error.to_string(), cause: $cause(&error) }
            }
        }
    )*};
}

convert!(
    gpu_sys::Error: of_driver,
    device_cache::Error: of_cache,
    numa_host::Error: of_pinned,
    ipc_memory::Error: of_sharing,
    gpu_sleep::Error: of_sleep
);
